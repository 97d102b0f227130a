use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use process_wrap::tokio::{ChildWrapper, CommandWrap};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use super::parameters::Parameters;
use super::secrets::Secrets;
use super::template::Template;
use super::{MAX_OUTPUT_BYTES, configure};
use crate::arguments::Arguments;
use crate::{Error, Tool, ToolError};

/// What a program inherits, beside its locale: enough to find programs and to speak the user's language. Any
/// other variable may be a secret. Those after `TMPDIR` are Windows'.
const INHERITED: [&str; 21] = [
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TERM",
    "LANG",
    "LANGUAGE",
    "TZ",
    "TMPDIR",
    "APPDATA",
    "COMSPEC",
    "LOCALAPPDATA",
    "PATHEXT",
    "PROGRAMFILES",
    "SYSTEMDRIVE",
    "SYSTEMROOT",
    "TEMP",
    "TMP",
    "USERNAME",
    "USERPROFILE",
];
/// A prefix would not do: SSH passes any `LC_*` on, so people put secrets there.
pub(super) const LOCALE: [&str; 7] =
    ["LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"];

/// A tool that runs one program, with a list of arguments and no shell.
///
/// ```toml
/// description = "Count a file's words. Call it when asked how long a text is."
/// command = ["wc", "-w", "--", "{path}"]
/// parameters = { path = "The file's name" }
/// env = { LC_ALL = "C.UTF-8", TOKEN = "${MY_TOKEN}" }
/// read_only = true    # false by default, so that each call needs approval
/// timeout = 60        # seconds
/// ```
///
/// A value stays within its one argument, and cannot turn it into an option: unless `--` comes earlier, an
/// argument that a value would start with `-` is refused. An argument that names an optional parameter is
/// left out when the parameter is. The program gets `env`, and of your environment only the likes of `PATH`, `HOME`
/// and the locale.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandTool {
    description: String,
    command: Vec<String>,
    #[serde(default)]
    parameters: Parameters,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    read_only: bool,
    timeout: Option<f64>,
}

impl CommandTool {
    /// The program will run in `folder`.
    ///
    /// # Errors
    /// If the definition is unsound, or a variable that it names is not set.
    pub fn build(&self, name: &str, folder: impl AsRef<Path>) -> Result<Tool, Error> {
        self.try_build(name, folder.as_ref())
            .map_err(|fault| Error::Invalid(format!("tool {name:?}: {fault}")))
    }

    fn try_build(&self, name: &str, folder: &Path) -> Result<Tool, String> {
        let (program, arguments) = self.command.split_first().ok_or("command is empty")?;
        let mut program = Program::new(program, &self.env, folder)?;
        let arguments = arguments.iter().map(|argument| Template::parse(argument, &self.parameters));
        let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        let is_used = |name: &&str| arguments.iter().flat_map(Template::parameters).any(|used| used == *name);
        if let Some(unused) = self.parameters.names().find(|name| !is_used(name)) {
            return Err(format!("no argument of command holds {{{unused}}}"));
        }
        program.secrets.add(arguments.iter().flat_map(Template::secrets));

        let shared = Arc::new((program, arguments));
        let tool = Tool::with_arguments(name, &self.description, self.parameters.schema()?, move |values| {
            let shared = Arc::clone(&shared);
            async move { shared.0.run(fill(&shared.1, &values)?).await }
        });
        configure(tool, self.read_only, self.timeout)
    }
}

fn fill(templates: &[Template], values: &Arguments) -> Result<Vec<String>, ToolError> {
    let (mut arguments, mut options_ended) = (Vec::new(), false);
    let spelled = values.spelled();
    for template in templates {
        let Some(argument) = template.fill(&spelled, |value| value) else { continue };
        let is_number = template.parameters().all(|name| values.is_number(name));
        if argument.starts_with('-') && template.prefix().is_empty() && !options_ended && !is_number {
            return Err(
                format!("{argument:?} would be read as an option. A value cannot start with \"-\".").into()
            );
        }
        options_ended |= argument == "--";
        arguments.push(argument);
    }
    Ok(arguments)
}

/// A program, with the folder and environment to start it in.
pub(super) struct Program {
    name: String,
    folder: PathBuf,
    env: Vec<(String, String)>,
    pub secrets: Secrets,
}

impl Program {
    pub fn new(name: &str, declared: &BTreeMap<String, String>, folder: &Path) -> Result<Self, String> {
        let (mut env, mut secrets) = (Vec::new(), Secrets::default());
        // A program's path is no secret, and its messages often name it.
        let name = Template::fixed(name, &mut Secrets::default())
            .map_err(|fault| format!("the program must be fixed: {fault}"))?;
        for (key, value) in declared {
            let value =
                Template::fixed(value, &mut secrets).map_err(|fault| format!("env.{key}: {fault}"))?;
            env.push((key.clone(), value));
        }
        let folder = std::path::absolute(folder).map_err(|error| format!("{}: {error}", folder.display()))?;
        Ok(Self { name, folder, env, secrets })
    }

    pub fn command(&self, arguments: Vec<String>) -> Command {
        // Platforms disagree on whether a relative program is found from the old folder or the new one.
        let is_path = Path::new(&self.name).components().count() > 1;
        let mut command =
            Command::new(if is_path { self.folder.join(&self.name) } else { self.name.as_str().into() });
        command.args(arguments).current_dir(&self.folder);
        let inherited =
            INHERITED.iter().chain(&LOCALE).filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.env_clear().envs(inherited).envs(self.env.iter().cloned());
        command
    }

    pub fn cannot_start(&self, error: &io::Error) -> String {
        format!("cannot start {:?} in {}: {error}", self.name, self.folder.display())
    }

    async fn run(&self, arguments: Vec<String>) -> Result<String, ToolError> {
        let mut command = self.command(arguments);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut command = CommandWrap::from(command);
        #[cfg(unix)]
        command.wrap(process_wrap::tokio::ProcessGroup::leader());
        let child = command.spawn().map_err(|error| self.cannot_start(&error))?;
        let mut running = Running { child, has_exited: false };

        let (stdout, stderr) = (running.child.stdout().take(), running.child.stderr().take());
        let (stdout, stderr) = tokio::try_join!(read_output(stdout), read_output(stderr))?;
        let status = running.child.wait().await?;
        running.has_exited = true;
        let text =
            if status.success() && !stdout.is_empty() { stdout } else { format!("{stdout}\n{stderr}") };
        let text = self.secrets.redact(text.trim());
        if status.success() { Ok(text) } else { Err(format!("The command failed ({status}). {text}").into()) }
    }
}

/// Ends the program and all that it started when a call is dropped, as it is at a time-out.
struct Running {
    child: Box<dyn ChildWrapper>,
    has_exited: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_exited {
            // It fails only if the processes are gone already.
            let _ = self.child.start_kill();
        }
    }
}

async fn read_output(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    }
    if bytes.len() > MAX_OUTPUT_BYTES {
        return Err(io::Error::other(format!(
            "The command wrote more than {MAX_OUTPUT_BYTES} bytes and was stopped."
        )));
    }
    Ok(String::from_utf8_lossy(&bytes).trim_end().into())
}
