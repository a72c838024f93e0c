# The events of Nexmark, with times in milliseconds. The queries are in flowc.toml.
collections:
  person:
    key: [/id]
    schema:
      type: object
      required: [id, name, email, card, city, state, time, extra]
      properties:
        id: { type: integer }
        name: { type: string }
        email: { type: string }
        card: { type: string }
        city: { type: string }
        state: { type: string }
        time: { type: integer }
        extra: { type: string }

  auction:
    key: [/id]
    schema:
      type: object
      required: [id, item, description, initial, reserve, time, expires, seller, category, extra]
      properties:
        id: { type: integer }
        item: { type: string }
        description: { type: string }
        initial: { type: integer }
        reserve: { type: integer }
        time: { type: integer }
        expires: { type: integer }
        seller: { type: integer }
        category: { type: integer }
        extra: { type: string }

  bid:
    key: [/id]
    schema:
      type: object
      required: [id, auction, bidder, price, channel, url, time, extra]
      properties:
        id: { type: integer }
        auction: { type: integer }
        bidder: { type: integer }
        price: { type: integer }
        channel: { type: string }
        url: { type: string }
        time: { type: integer }
        extra: { type: string }
