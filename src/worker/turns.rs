//! Taking tenants in turn.

use std::collections::{HashMap, VecDeque};

/// The items of each tenant, in their order. Tenants keep the order in which they first appear.
pub(super) fn lines<T>(items: Vec<T>, tenant_of: impl Fn(&T) -> &str) -> Vec<VecDeque<T>> {
    let mut ranks = HashMap::new();
    let places = Vec::from_iter(items.iter().map(|item| {
        let newcomer = ranks.len();
        *ranks.entry(tenant_of(item)).or_insert(newcomer)
    }));
    let mut lines = Vec::from_iter((0..ranks.len()).map(|_| VecDeque::new()));
    places.into_iter().zip(items).for_each(|(place, item)| lines[place].push_back(item));
    lines
}

/// The first item of each tenant, then the second of each, and so on.
#[cfg(feature = "mail")]
pub(crate) fn in_turn<T>(items: Vec<T>, tenant_of: impl Fn(&T) -> &str) -> Vec<T> {
    let mut lines = lines(items, tenant_of);
    let mut ordered = Vec::new();
    while !lines.is_empty() {
        ordered.extend(lines.iter_mut().filter_map(VecDeque::pop_front));
        lines.retain(|line| !line.is_empty());
    }
    ordered
}

#[cfg(all(test, feature = "mail"))]
mod tests {
    #[test]
    fn each_tenant_has_one_item_in_each_round() {
        let items = vec!["b1", "b2", "b3", "a1", "c1", "a2"];
        assert_eq!(super::in_turn(items, |it| &it[..1]), ["b1", "a1", "c1", "b2", "a2", "b3"]);
    }
}
