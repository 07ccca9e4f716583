//! Finding the files, filters, tests and functions that a template uses but that do not exist,
//! without rendering the template.

use std::collections::BTreeSet;

use minijinja::machinery::{Instruction, Instructions, get_compiled_template};
use minijinja::{Environment, Template, Value, context};

use super::files::{Files, TemplateFile};

/// What MiniJinja itself provides inside blocks, loops and macros.
const IMPLICIT_FUNCTIONS: [&str; 3] = ["super", "loop", "caller"];

/// Something that a template names.
enum Name {
    Filter(String),
    Test(String),
    Function(String),
    /// An include may name several files, of which one must exist.
    TemplateFile {
        choices: Vec<String>,
        is_optional: bool,
    },
    /// A macro, an import or a variable that the template defines.
    Defined(String),
}

/// Checks every file that a mail could name, and every file that those refer to.
pub(super) fn all(files: &Files, environment: &Environment<'static>) -> Result<(), String> {
    let mut unchecked: Vec<&TemplateFile> = files.parts().collect();
    let mut checked = BTreeSet::new();
    let mut defined: BTreeSet<String> = environment
        .globals()
        .map(|(name, _)| name)
        .chain(IMPLICIT_FUNCTIONS)
        .map(Into::into)
        .collect();
    let mut calls = Vec::new();

    while let Some(file) = unchecked.pop() {
        if !checked.insert(&file.name) {
            continue;
        }
        if let Some(problem) = &file.problem {
            return Err(problem.clone());
        }
        let template = environment.get_template(&file.name).map_err(|error| error.to_string())?;
        for (line, name) in names_in(&template) {
            let place = format!("{}, line {line}", file.name);
            match name {
                Name::Filter(name) if !holds(environment, "name is filter", &name) => {
                    return Err(format!(
                        "{place}: there is no filter `{name}`; correct it, or add it with `Templates::filter`"
                    ));
                }
                Name::Test(name) if !holds(environment, "name is test", &name) => {
                    return Err(format!("{place}: there is no test `{name}`; correct it"));
                }
                Name::Filter(_) | Name::Test(_) => {}
                Name::Function(name) => calls.push((place, name)),
                Name::Defined(name) => {
                    defined.insert(name);
                }
                Name::TemplateFile { choices, is_optional } => {
                    let found: Vec<_> =
                        choices.iter().flat_map(|name| meanings(files, name, file)).collect();
                    if found.is_empty() && !is_optional {
                        let names = choices.join(" or ");
                        return Err(format!("{place}: there is no file {names}; add it"));
                    }
                    unchecked.extend(found);
                }
            }
        }
    }

    // A file can call a macro of the file that includes it, so any definition will do.
    match calls.iter().find(|(_, name)| !defined.contains(name)) {
        Some((place, name)) => Err(format!(
            "{place}: there is no function or macro `{name}`; correct it, or add it with `Templates::function`"
        )),
        None => Ok(()),
    }
}

fn holds(environment: &Environment<'static>, question: &'static str, name: &str) -> bool {
    let question = environment.compile_expression(question);
    question.and_then(|question| question.eval(context! { name })).is_ok_and(|yes| yes.is_true())
}

/// The files that `name` can mean, over all the locales in which `referrer` is used.
fn meanings<'f>(files: &'f Files, name: &str, referrer: &TemplateFile) -> Vec<&'f TemplateFile> {
    let own = referrer.name.split_once('/').and_then(|(folder, _)| language(folder));
    let folders = files.folders().into_iter();
    let locales = folders.filter(|folder| own.is_none() || language(folder) == own);
    let locales = locales.map(Some).chain([None]);
    locales.filter_map(|locale| files.resolve(name, &referrer.name, locale)).collect()
}

/// `de` for the folder `de-CH`, and nothing for one such as `partials`.
fn language(folder: &str) -> Option<String> {
    folder.split(['-', '_']).next().filter(|code| code.len() == 2).map(str::to_ascii_lowercase)
}

/// Everything that a template names, each with its line.
fn names_in<'t>(template: &Template<'t, 't>) -> Vec<(usize, Name)> {
    let compiled = get_compiled_template(template);
    let mut names = Vec::new();
    for code in [&compiled.instructions].into_iter().chain(compiled.blocks.values()) {
        for position in (0..).take_while(|position| code.get(*position).is_some()) {
            if let Some(name) = name_at(code, position) {
                names.push((code.get_line(position).unwrap_or(1), name));
            }
        }
    }
    names
}

fn name_at(code: &Instructions<'_>, position: u32) -> Option<Name> {
    // Only constant file names can be checked. If a name is computed, a missing file shows only
    // when a mail is rendered.
    let file = |is_optional| match code.get(position.checked_sub(1)?)? {
        Instruction::LoadConst(names) => {
            Some(Name::TemplateFile { choices: texts(names), is_optional })
        }
        _ => None,
    };
    match *code.get(position)? {
        Instruction::ApplyFilter(name, ..) => Some(Name::Filter(name.into())),
        Instruction::PerformTest(name, ..) => Some(Name::Test(name.into())),
        Instruction::CallFunction(name, _) => Some(Name::Function(name.into())),
        Instruction::StoreLocal(name) => Some(Name::Defined(name.into())),
        Instruction::Include(is_optional) => file(is_optional),
        Instruction::LoadBlocks => file(false),
        _ => None,
    }
}

fn texts(one_or_many: &Value) -> Vec<String> {
    match one_or_many.as_str() {
        Some(one) => vec![one.into()],
        None => one_or_many.try_iter().into_iter().flatten().map(|one| one.to_string()).collect(),
    }
}
