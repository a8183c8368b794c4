DOCUMENTATION:
  name: quote_systemd
  author: ratelab contributors (!UNKNOWN)
  short_description: Quote a list of arguments for a unit's ExecStart
  description: A user's text in the input stays literal.
  options:
    _input: {description: The value to quote., type: raw, required: true}
