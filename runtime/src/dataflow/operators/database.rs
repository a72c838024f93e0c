//! A derivation's SQLite database, which a checkpoint keeps as an image.

use std::rc::Rc;
use std::sync::Arc;

use crate::dataflow::Flow;
use crate::dataflow::storage::{Archive, Bytes, Cache, Pages, Persist};
use crate::error::Result;
use crate::lambda::Database;
use crate::run::Run;
use crate::spec::CollectionId;

/// It is opened when it is first used.
pub struct KeptDatabase {
    open: Option<Database>,
    /// A page for each of its schemas, as the last checkpoint has them.
    image: Pages<Bytes>,
    has_changed: bool,
    run: Arc<Run>,
    id: CollectionId,
    cache: Rc<Cache>,
}

impl Flow<'_> {
    pub(super) fn database(&self) -> KeptDatabase {
        let (run, id, cache) = (self.run.clone(), self.derivation, self.cache.clone());
        KeptDatabase { open: None, image: Pages::new(&cache), has_changed: false, run, id, cache }
    }
}

impl KeptDatabase {
    pub fn get(&mut self) -> Result<&mut Database> {
        let image = (0..self.image.len()).map(|schema| &**self.image.get(schema));
        let open = || self.run.database_from(self.id, &Vec::from_iter(image));
        let database = self.open.take().map_or_else(open, Ok)?;
        if !std::mem::replace(&mut self.has_changed, true) {
            self.image = Pages::new(&self.cache);
        }
        Ok(self.open.insert(database))
    }

    /// The bytes of each of its schemas, as they are now.
    pub fn take_image(&mut self) -> Result<Vec<Arc<[u8]>>> {
        self.get()?;
        let (image, database) = self
            .open
            .take()
            .expect("it has just been opened")
            .image(self.run.derivation(self.id))?;
        self.open = Some(database);
        Ok(image)
    }

    /// Goes back to an image, or without one to what the migrations make.
    pub fn go_back_to(&mut self, image: &[Arc<[u8]>]) -> Result<()> {
        (self.image, self.has_changed) = (Pages::new(&self.cache), true);
        self.open = Some(
            self.run
                .database_from(self.id, &Vec::from_iter(image.iter().map(|schema| &**schema)))?,
        );
        Ok(())
    }
}

impl Persist for KeptDatabase {
    fn persist(&mut self, archive: &mut Archive) {
        if let Some(database) = self.open.take_if(|_| std::mem::take(&mut self.has_changed)) {
            let imaged = database.image(self.run.derivation(self.id));
            let (image, database) = imaged.unwrap_or_else(|error| self.run.watch.halt(error));
            self.open = Some(database);
            image.into_iter().for_each(|schema| self.image.push(schema));
            self.image.evict();
        }
        self.image.persist(archive);
    }
}
