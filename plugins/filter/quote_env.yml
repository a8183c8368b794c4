DOCUMENTATION:
  name: quote_env
  author: ratelab contributors (!UNKNOWN)
  short_description: Quote the value of an environment variable for both systemd and sh
  description: A user's text in the input stays literal.
  options:
    _input: {description: The value to quote., type: raw, required: true}
