- id: expspec-validate
  name: expspec validate
  description: Refuse a commit whose specs are malformed, unpinned, or could not train.
  entry: expspec validate --offline
  language: python
  files: (^|/)(spec\.ya?ml|specs/[^/]+\.ya?ml)$
  require_serial: true
