import:
  - sources.flow.yaml
  - approved.flow.yaml
  - totals.flow.yaml
  - tags.flow.yaml
  - average.flow.yaml
  - details.flow.yaml
  - velocity.flow.yaml
