import:
  - sources.flow.yaml
  - approved.flow.yaml
  - totals.flow.yaml
  - tags.flow.yaml
