# Derived documents, by the fields of their key.
$defs:
  id: { $anchor: id, type: object, required: [id], properties: { id: { type: integer } } }
  grp: { $anchor: grp, type: object, required: [grp], properties: { grp: { type: string } } }
  tagged: { $anchor: tagged, type: object, required: [id, tag], properties: { id: { type: integer }, tag: { type: string } } }
