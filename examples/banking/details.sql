CREATE TABLE customers (id TEXT PRIMARY KEY NOT NULL, name TEXT, email TEXT);
CREATE TABLE accounts (id TEXT PRIMARY KEY NOT NULL, customer TEXT, product TEXT);
CREATE TABLE merchants (id TEXT PRIMARY KEY NOT NULL, name TEXT, trade TEXT, city TEXT);
CREATE TABLE payments (id TEXT PRIMARY KEY NOT NULL, account TEXT, merchant TEXT, document TEXT NOT NULL);

-- For the interpreter. The compiled pipeline arranges its own joins.
CREATE INDEX accounts_by_customer ON accounts (customer);
CREATE INDEX payments_by_account ON payments (account);
CREATE INDEX payments_by_merchant ON payments (merchant);
