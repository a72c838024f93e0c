# The tables of TPC-H. The queries are in flowc.toml.
collections:
  region:
    key: [/r_regionkey]
    schema:
      type: object
      required: [r_regionkey, r_name, r_comment]
      properties:
        _meta: &meta { type: object, properties: { op: { enum: [c, u, d] } } }
        r_regionkey: { type: integer }
        r_name: { type: string }
        r_comment: { type: string }

  nation:
    key: [/n_nationkey]
    schema:
      type: object
      required: [n_nationkey, n_name, n_regionkey, n_comment]
      properties:
        _meta: *meta
        n_nationkey: { type: integer }
        n_name: { type: string }
        n_regionkey: { type: integer }
        n_comment: { type: string }

  supplier:
    key: [/s_suppkey]
    schema:
      type: object
      required: [s_suppkey, s_name, s_address, s_nationkey, s_phone, s_acctbal, s_comment]
      properties:
        _meta: *meta
        s_suppkey: { type: integer }
        s_name: { type: string }
        s_address: { type: string }
        s_nationkey: { type: integer }
        s_phone: { type: string }
        s_acctbal: { type: number }
        s_comment: { type: string }

  customer:
    key: [/c_custkey]
    schema:
      type: object
      required: [c_custkey, c_name, c_address, c_nationkey, c_phone, c_acctbal, c_mktsegment, c_comment]
      properties:
        _meta: *meta
        c_custkey: { type: integer }
        c_name: { type: string }
        c_address: { type: string }
        c_nationkey: { type: integer }
        c_phone: { type: string }
        c_acctbal: { type: number }
        c_mktsegment: { type: string }
        c_comment: { type: string }

  part:
    key: [/p_partkey]
    schema:
      type: object
      required: [p_partkey, p_name, p_mfgr, p_brand, p_type, p_size, p_container, p_retailprice, p_comment]
      properties:
        _meta: *meta
        p_partkey: { type: integer }
        p_name: { type: string }
        p_mfgr: { type: string }
        p_brand: { type: string }
        p_type: { type: string }
        p_size: { type: integer }
        p_container: { type: string }
        p_retailprice: { type: number }
        p_comment: { type: string }

  partsupp:
    key: [/ps_partkey, /ps_suppkey]
    schema:
      type: object
      required: [ps_partkey, ps_suppkey, ps_availqty, ps_supplycost, ps_comment]
      properties:
        _meta: *meta
        ps_partkey: { type: integer }
        ps_suppkey: { type: integer }
        ps_availqty: { type: integer }
        ps_supplycost: { type: number }
        ps_comment: { type: string }

  orders:
    key: [/o_orderkey]
    schema:
      type: object
      required: [o_orderkey, o_custkey, o_orderstatus, o_totalprice, o_orderdate, o_orderpriority, o_clerk,
        o_shippriority, o_comment]
      properties:
        _meta: *meta
        o_orderkey: { type: integer }
        o_custkey: { type: integer }
        o_orderstatus: { type: string }
        o_totalprice: { type: number }
        o_orderdate: { type: string, format: date }
        o_orderpriority: { type: string }
        o_clerk: { type: string }
        o_shippriority: { type: integer }
        o_comment: { type: string }

  lineitem:
    key: [/l_orderkey, /l_linenumber]
    schema:
      type: object
      required: [l_orderkey, l_partkey, l_suppkey, l_linenumber, l_quantity, l_extendedprice, l_discount,
        l_tax, l_returnflag, l_linestatus, l_shipdate, l_commitdate, l_receiptdate,
        l_shipinstruct, l_shipmode, l_comment]
      properties:
        _meta: *meta
        l_orderkey: { type: integer }
        l_partkey: { type: integer }
        l_suppkey: { type: integer }
        l_linenumber: { type: integer }
        l_quantity: { type: integer }
        l_extendedprice: { type: number }
        l_discount: { type: number }
        l_tax: { type: number }
        l_returnflag: { type: string }
        l_linestatus: { type: string }
        l_shipdate: { type: string, format: date }
        l_commitdate: { type: string, format: date }
        l_receiptdate: { type: string, format: date }
        l_shipinstruct: { type: string }
        l_shipmode: { type: string }
        l_comment: { type: string }
