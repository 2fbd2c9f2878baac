//! `api-diff OLD NEW` prints what the crate `tidegate` promised in OLD and does not in NEW, and fails
//! if there is any. Each is a folder with the rustdoc JSON of `tidegate` and of its internal crates.
//!
//! An API is a set of lines, one for each item and each trait implementation, auto traits included.
//! It may only grow, so the comparison is a set difference.

use std::collections::{BTreeSet, HashMap};
use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use public_api::PublicItem;
use public_api::tokens::Token;
use rustdoc_types::{Attribute, Crate, Id, Item, ItemEnum, StructKind, VariantKind};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PUBLIC_CRATE: &str = "tidegate";
/// Rustdoc lists a re-export from one of these by its name alone, so its members are taken from there.
const INTERNAL_CRATES: [&str; 2] = ["tidegate_transport", "tidegate_shm"];

fn main() -> Result<ExitCode> {
    let [_, old, new] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: api-diff OLD NEW".into());
    };
    let (old, new) = (api(old.as_ref())?, api(new.as_ref())?);
    let lost = old.difference(&new).inspect(|line| println!("removed or changed: {line}")).count();
    println!("{} promises in the release, {lost} broken, {} new", old.len(), new.difference(&old).count());
    Ok(if lost == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn api(folder: &Path) -> Result<BTreeSet<String>> {
    let public = Docs::read(folder, PUBLIC_CRATE)?;
    let mut lines = BTreeSet::new();
    let mut reexports = BTreeSet::new();
    for item in &public.items {
        match &public.tree.index[&item.id()].inner {
            ItemEnum::Use(import) if is_ours(import.source.split("::").next().unwrap_or_default()) => {
                reexports.insert(import.name.as_str());
            }
            _ => lines.extend(public.promises(item)),
        }
    }

    for name in INTERNAL_CRATES {
        let internal = Docs::read(folder, name)?;
        let unresolved = reexports.clone();
        for item in &internal.items {
            if let Some(owner) = internal.owner(item).filter(|owner| unresolved.contains(owner)) {
                reexports.remove(owner);
                lines.extend(internal.promises(item));
            }
        }
    }
    if !reexports.is_empty() {
        return Err(format!("no internal crate defines the re-exports {reexports:?} by these names").into());
    }
    Ok(lines)
}

fn is_ours(crate_name: &str) -> bool {
    crate_name == PUBLIC_CRATE || INTERNAL_CRATES.contains(&crate_name)
}

/// One crate's rustdoc output.
struct Docs {
    tree: Crate,
    items: Vec<PublicItem>,
    /// Where in `items` each id is.
    positions: HashMap<Id, usize>,
}

impl Docs {
    fn read(folder: &Path, crate_name: &str) -> Result<Self> {
        let path = folder.join(format!("{crate_name}.json"));
        let text = std::fs::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let api = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true).build()?;
        let items = Vec::from_iter(api.into_items());
        let positions = items.iter().enumerate().map(|(position, item)| (item.id(), position)).collect();
        Ok(Self { tree: serde_json::from_slice(&text)?, items, positions })
    }

    /// The item, then what contains it, and so on up to the nearest module.
    fn ancestry<'a>(&'a self, item: &'a PublicItem) -> impl Iterator<Item = &'a PublicItem> {
        std::iter::successors(Some(item), |item| Some(&self.items[*self.positions.get(&item.parent_id()?)?]))
            .take_while(|item| !matches!(self.tree.index[&item.id()].inner, ItemEnum::Module(_)))
    }

    /// The name of the type, trait or function that the item is or belongs to.
    fn owner(&self, item: &PublicItem) -> Option<&str> {
        self.tree.index[&self.ancestry(item).last()?.id()].name.as_deref()
    }

    fn promises(&self, item: &PublicItem) -> Vec<String> {
        let details = &self.tree.index[&item.id()];
        let mut line = signature(item);
        // Gaining an auto trait breaks nobody, and users cannot name the two unstable marker traits.
        if let ItemEnum::Impl(block) = &details.inner
            && (block.is_negative || line.contains("::Freeze for") || line.contains("::UnsafeUnpin for"))
        {
            return Vec::new();
        }
        // A tuple struct with only private fields looks to its users like any other struct.
        if let ItemEnum::Struct(it) = &details.inner
            && let StructKind::Tuple(fields) = &it.kind
            && !fields.is_empty()
            && fields.iter().all(Option::is_none)
        {
            line = line.replacen(&format!("({})", vec!["_"; fields.len()].join(", ")), "", 1);
        }
        // A method's bounds are partly those of its `impl` block.
        if let Some(parent) = self.ancestry(item).nth(1)
            && matches!(self.tree.index[&parent.id()].inner, ItemEnum::Impl(_))
        {
            line = format!("{line}, in {}", signature(parent));
        }
        let members = self.fixed_members(details).map(|names| format!("{line} has exactly {names:?}"));
        let dyn_compatible = matches!(&details.inner, ItemEnum::Trait(it) if it.is_dyn_compatible)
            .then(|| format!("{line} is dyn compatible"));
        let not_const = line.replacen("pub const fn", "pub fn", 1);
        [members, dyn_compatible, Some(not_const), Some(line)].into_iter().flatten().collect()
    }

    /// The members that users may list in full, in a `match`, a literal or an `impl`. Adding to these
    /// breaks them, unlike any other addition.
    fn fixed_members(&self, item: &Item) -> Option<BTreeSet<&str>> {
        if item.attrs.contains(&Attribute::NonExhaustive) {
            return None;
        }
        let members = match &item.inner {
            ItemEnum::Enum(it) if !it.has_stripped_variants => it.variants.clone(),
            ItemEnum::Trait(it) => it.items.iter().copied().filter(|id| self.is_required(id)).collect(),
            ItemEnum::Struct(it) => match &it.kind {
                StructKind::Plain { fields, has_stripped_fields: false } => fields.clone(),
                StructKind::Tuple(fields) => fields.iter().copied().collect::<Option<_>>()?,
                _ => return None,
            },
            ItemEnum::Variant(it) => match &it.kind {
                VariantKind::Struct { fields, has_stripped_fields: false } => fields.clone(),
                _ => return None,
            },
            _ => return None,
        };
        members.iter().map(|id| self.tree.index[id].name.as_deref()).collect()
    }

    fn is_required(&self, trait_member: &Id) -> bool {
        match &self.tree.index[trait_member].inner {
            ItemEnum::Function(function) => !function.has_body,
            ItemEnum::AssocConst { value, .. } => value.is_none(),
            _ => true,
        }
    }
}

/// The item as text. Our own paths lose their crate and modules, so that a type may move between them.
fn signature(item: &PublicItem) -> String {
    let tokens = Vec::from_iter(item.tokens().map(Token::text));
    let (mut text, mut rest, mut in_our_path) = (String::new(), &tokens[..], false);
    while let [token, after @ ..] = rest {
        in_our_path = (in_our_path || is_ours(token))
            && token.starts_with(char::is_lowercase)
            && after.first() == Some(&"::");
        if in_our_path {
            rest = &after[1..];
        } else {
            text.push_str(token);
            rest = after;
        }
    }
    text
}
