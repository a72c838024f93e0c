import: [sources.flow.yaml]
collections:
  # A four-way join. Each side stores its row and runs the same query for it, so a payment appears
  # whichever of its four rows comes last. flowc sees that these are one join.
  bank/payment-details:
    key: [/payment_id]
    schema:
      type: object
      required: [payment_id]
      properties:
        payment_id: { type: string, format: uuid }
    derive:
      using: { sqlite: { migrations: [details.sql] } }
      transforms:
        - name: customers
          source: bank/customers
          shuffle: { key: [/customer_id] }
          lambda: |
            INSERT OR REPLACE INTO customers VALUES ($customer_id, $name, $email);
            SELECT json_patch(p.document, json_object(
              'customer', c.name, 'email', c.email, 'product', a.product,
              'merchant', m.name, 'trade', m.trade, 'city', m.city
            ))
            FROM payments AS p, accounts AS a, customers AS c, merchants AS m
            WHERE a.id = p.account AND c.id = a.customer AND m.id = p.merchant AND c.id = $customer_id;

        - name: accounts
          source: bank/accounts
          shuffle: { key: [/account_id] }
          lambda: |
            INSERT OR REPLACE INTO accounts VALUES ($account_id, $customer_id, $product);
            SELECT json_patch(p.document, json_object(
              'customer', c.name, 'email', c.email, 'product', a.product,
              'merchant', m.name, 'trade', m.trade, 'city', m.city
            ))
            FROM payments AS p, accounts AS a, customers AS c, merchants AS m
            WHERE a.id = p.account AND c.id = a.customer AND m.id = p.merchant AND a.id = $account_id;

        - name: merchants
          source: bank/merchants
          shuffle: { key: [/merchant_id] }
          lambda: |
            INSERT OR REPLACE INTO merchants VALUES ($merchant_id, $name, $trade, $city);
            SELECT json_patch(p.document, json_object(
              'customer', c.name, 'email', c.email, 'product', a.product,
              'merchant', m.name, 'trade', m.trade, 'city', m.city
            ))
            FROM payments AS p, accounts AS a, customers AS c, merchants AS m
            WHERE a.id = p.account AND c.id = a.customer AND m.id = p.merchant AND m.id = $merchant_id;

        - name: payments
          source: bank/payments
          shuffle: { key: [/payment_id] }
          lambda: |
            INSERT OR REPLACE INTO payments VALUES ($payment_id, $account_id, $merchant_id, $flow_document);
            SELECT json_patch(p.document, json_object(
              'customer', c.name, 'email', c.email, 'product', a.product,
              'merchant', m.name, 'trade', m.trade, 'city', m.city
            ))
            FROM payments AS p, accounts AS a, customers AS c, merchants AS m
            WHERE a.id = p.account AND c.id = a.customer AND m.id = p.merchant AND p.id = $payment_id;
