# The benchmark's second workload: a log of wide rows of integers.
collections:
  plant/readings:
    key: [/id]
    schema:
      type: object
      required: [id, second, sensor]
      properties:
        id: &integer { type: integer }
        second: *integer
        sensor: *integer
        c00: *integer
        c01: *integer
        c02: *integer
        c03: *integer
        c04: *integer
        c05: *integer
        c06: *integer
        c07: *integer
        c08: *integer
        c09: *integer
        c10: *integer
        c11: *integer
        c12: *integer
        c13: *integer
        c14: *integer
        c15: *integer
        c16: *integer
        c17: *integer
        c18: *integer
        c19: *integer
        c20: *integer
        c21: *integer
        c22: *integer
        c23: *integer
        c24: *integer
        c25: *integer
        c26: *integer
        c27: *integer
        c28: *integer
        c29: *integer
        c30: *integer
        c31: *integer
        c32: *integer
        c33: *integer
        c34: *integer
        c35: *integer
        c36: *integer
        c37: *integer
        c38: *integer
        c39: *integer

  plant/alarms:
    key: [/id]
    schema: { type: object, required: [id], properties: { id: *integer } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: overLimit
          source: plant/readings
          shuffle: any
          lambda: SELECT $id, $sensor, $c07 - $c21 AS spread WHERE $c07 - $c21 > 80000;

  plant/hours:
    key: [/sensor, /hour]
    schema:
      type: object
      reduce: { strategy: merge }
      required: [sensor, hour]
      properties:
        sensor: *integer
        hour: *integer
        readings: { type: integer, reduce: { strategy: sum } }
        energy: { type: integer, reduce: { strategy: sum } }
        peak: { type: integer, reduce: { strategy: maximize } }
    derive:
      using: { sqlite: {} }
      transforms:
        - name: addReading
          source: plant/readings
          shuffle: any
          lambda: |
            SELECT $sensor, $second / 3600 AS hour, 1 AS readings, $c00 + $c01 + $c02 AS energy, $c39 AS peak;
