dependencies:
  - ratelab
