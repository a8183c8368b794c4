DOCUMENTATION:
  name: quote_yaml
  author: ratelab contributors (!UNKNOWN)
  short_description: Serialize a value as YAML that Envoy and PyYAML read alike
  description: A user's text in the input stays literal.
  options:
    _input: {description: The value to quote., type: raw, required: true}
    block: {description: Use block style instead of one line., type: bool, default: false}
