//! A table in memory that can have hidden columns, which in SQLite only a virtual table can.
//!
//! A view needs one only if it names `flow_document` and also has a `*`. It has no indexes.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_int};

use rusqlite::types::{Value, ValueRef};
use rusqlite::vtab::{
    Context, CreateVTab, Filters, IndexInfo, Inserts, Module, UpdateVTab, Updates, VTab,
    VTabConnection, VTabCursor, VTabKind,
};
use rusqlite::{Connection, Error, Result, ffi};

pub const MODULE: &str = "flowc_rows";

pub fn register(connection: &mut Connection) -> Result<()> {
    const ROWS: Module<Rows> = Module::update_module();
    connection.create_module(MODULE, &ROWS, None)
}

#[repr(C)]
struct Rows {
    base: ffi::sqlite3_vtab,
    rows: Vec<Vec<Value>>,
}

// SAFETY: SQLite uses the pointers in `base` only during a call on its connection, which has one owner.
#[allow(unsafe_code)]
unsafe impl Send for Rows {}

// SAFETY: it is `repr(C)`, and starts with SQLite's own struct.
#[allow(unsafe_code)]
unsafe impl VTab for Rows {
    type Aux = ();
    type Cursor<'a> = Cursor<'a>;

    fn connect(
        _: &mut VTabConnection,
        _: Option<&()>,
        _: &str,
        _: &str,
        _: &str,
        columns: &[&str],
    ) -> Result<(Cow<'static, CStr>, Rows)> {
        let schema = CString::new(format!("CREATE TABLE rows ({})", columns.join(", ")))?;
        Ok((schema.into(), Rows { base: ffi::sqlite3_vtab::default(), rows: Vec::new() }))
    }

    fn best_index(&self, _: &mut IndexInfo) -> Result<bool> {
        Ok(true)
    }

    fn open(&self) -> Result<Cursor<'_>> {
        Ok(Cursor { base: ffi::sqlite3_vtab_cursor::default(), rows: &self.rows, next: 0 })
    }
}

impl CreateVTab for Rows {
    const KIND: VTabKind = VTabKind::Default;
}

impl UpdateVTab for Rows {
    fn insert(&mut self, arguments: &Inserts<'_>) -> Result<i64> {
        // The first two are rowids.
        let values = arguments.iter().skip(2).map(Value::try_from);
        self.rows.push(values.collect::<std::result::Result<_, _>>()?);
        Ok(self.rows.len() as i64)
    }

    fn delete(&mut self, _: ValueRef<'_>) -> Result<()> {
        Err(Error::InvalidQuery)
    }

    fn update(&mut self, _: &Updates<'_>) -> Result<()> {
        Err(Error::InvalidQuery)
    }
}

#[repr(C)]
struct Cursor<'r> {
    base: ffi::sqlite3_vtab_cursor,
    rows: &'r [Vec<Value>],
    next: usize,
}

// SAFETY: it is `repr(C)`, and starts with SQLite's own struct.
#[allow(unsafe_code)]
unsafe impl VTabCursor for Cursor<'_> {
    fn filter(&mut self, _: c_int, _: Option<&CStr>, _: &Filters<'_>) -> Result<()> {
        self.next = 0;
        Ok(())
    }

    fn next(&mut self) -> Result<()> {
        self.next += 1;
        Ok(())
    }

    fn eof(&self) -> bool {
        self.next == self.rows.len()
    }

    fn column(&self, result: &mut Context, column: c_int) -> Result<()> {
        result.set_result(&self.rows[self.next][column as usize])
    }

    fn rowid(&self) -> Result<i64> {
        Ok(self.next as i64 + 1)
    }
}
