//! Lists that grow only as their items are read. serde's own set aside what a length field claims,
//! and take any number of items that are larger in memory than in the input.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{Error, MapAccess, SeqAccess, Unexpected, Visitor},
};

/// Above the sectors of any WindowPoSt, which is the longest list of a request.
pub const MOST_ITEMS: usize = 1 << 18;

#[derive(Serialize)]
#[serde(transparent)]
pub struct List<T, const MOST: usize = MOST_ITEMS>(pub Vec<T>);

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self(Vec::from_iter(items))
    }
}

struct Items<T> {
    most: usize,
    item: PhantomData<T>,
}

impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a sequence")
    }

    /// serde's own error would quote it whole.
    fn visit_str<E: Error>(self, _: &str) -> Result<Vec<T>, E> {
        Err(E::invalid_type(Unexpected::Other("string"), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Vec<T>, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = source.next_element()? {
            if items.len() == self.most {
                return Err(A::Error::custom(format!("a list has more than {} items", self.most)));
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
    List::<T>::deserialize(source).map(|List(items)| items)
}

impl<'de, T: Deserialize<'de>, const MOST: usize> Deserialize<'de> for List<T, MOST> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let items = Items { most: MOST, item: PhantomData };
        match source.is_human_readable() {
            true => source.deserialize_any(items).map(Self),
            false => source.deserialize_seq(items).map(Self),
        }
    }
}

struct OneEntry<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneEntry<T> {
    type Value = BTreeMap<String, T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Self::Value, A::Error> {
        match (source.next_entry()?, source.next_key::<String>()?) {
            (first, None) => Ok(first.into_iter().collect()),
            (_, Some(_)) => Err(A::Error::custom("it has more than one entry")),
        }
    }
}

/// For `deserialize_with`: a map of at most one entry.
pub fn one_entry<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    source: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    source.deserialize_map(OneEntry(PhantomData))
}
