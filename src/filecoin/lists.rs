//! Lists that grow only as their items are read. serde's own set aside what a length field claims,
//! and take any number of items that are larger in memory than in the input.

use std::{fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, SeqAccess, Visitor},
};

/// Above the sectors of any WindowPoSt, which is the longest list of a request.
pub const MOST_ITEMS: usize = 1 << 18;

#[derive(Serialize)]
#[serde(transparent)]
pub struct List<T>(pub Vec<T>);

struct Items<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element()? {
            if items.len() == MOST_ITEMS {
                return Err(A::Error::custom(format!("a list has more than {MOST_ITEMS} items")));
            }
            // Half as much again each time, since most lists are of one to seven hashes.
            if items.len() == items.capacity() {
                items.reserve_exact(1 + items.len() / 2);
            }
            items.push(item);
        }
        Ok(items)
    }
}

/// For `deserialize_with`.
pub fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(source: D) -> Result<Vec<T>, D::Error> {
    source.deserialize_seq(Items(PhantomData))
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        list(source).map(Self)
    }
}
