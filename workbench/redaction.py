"""Remove directories, this user's name and this host's name from text that is meant to be shared."""

import getpass
import re
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

_DATA_EXTENSION = r"\.(?:gguf|GGUF|bin|safetensors|jsonl?|csv|log|sql)\b"
_EXTENSION = rf"(?:{_DATA_EXTENSION}|\.(?:py|ipynb|md|txt|html|png|svg|so|dll|dylib|exe)\b)"
_MAX_NAME_LENGTH = 255

# A path starts at the beginning of a word, after an escaped newline or tab, or attached to a one-letter flag.
_START = r"(?:(?<![\w/\\<)\]}.~%$+-])|(?<=\\[nt])|(?<=\s-[A-Za-z])(?!\w\w)|(?<=<)(?=\w+://))"
# "~5/s", "$5/day" and "/1e9/seconds" are arithmetic.
_POSIX_ROOT = (
    r"(?:(?:~(?!\d)[\w.-]*|\.\.?|\$(?!\d)\w+|\$\{\w+\})(?:\\?/){1,2}|(?:\\?/){1,2}(?![\d.e]+/\w+(?![\w./]))"
    r"|[a-z][a-z0-9+]{1,9}:/{2,4})"
)
# "Q:\nA:\n" is a string with escape sequences, and "\\d+\\." is a regular expression.
_WINDOWS_ROOT = (
    r"(?:(?:(?:file:/+|\\+[?.]\\+)?(?:(?![ab]:\\t)[A-Za-z]:|%\w+%)(?=[\\/])|(?:~|\.\.?|\$env:\w+)(?=\\))"
    r"(?!\\n(?![a-z\d]))[\\/]+|\\{2,4}(?:\?\\+)?(?=\w[\w.$@-]+\\))"
)
_HOME_ROOT = r"/(?:home|Users)/"

# An apostrophe, a comma or a bracket is part of a name (O'Brien) only where more of the name follows it.
_CHARACTER = r"""(?:[^\s/\\:;|<>"'`*?,()\[\]{}=\uff1a\uff0c\u3002]|(?<=\w)'(?=\w))"""
_DIRECTORY_CHARACTER = rf"(?:{_CHARACTER}|[,()\[\]{{}}=\uff0c]|\\(?= ))"
# A space continues a directory's name unless a flag, another path or a rate such as "5 tokens/s" follows it.
_SPACE = r" (?!-+\w|[~.$]+[/\\]|\S*/s\b|\d+/\d+\b)"
# In "/tmp/x and measured prefill/decode", a sentence runs on to a word with one slash, and no path follows that.
# A capitalized name, as in "/Volumes/Backup 2 TB/models", is a directory's.
_PROSE = (
    r"(?![A-Z])(?=[^/\\\n]{0,255} "
    r"(?:and|or|is|are|was|were|has|the|to|at|in|on|for|with|from|via|using|gives|uses|runs|\d+) )"
    r"[^/\\\n]{1,255} [\w+-]+/[\w+-]++(?![/\\]|\.\w)"
)
_DIRECTORY = (
    rf"(?=[^\s])(?!{_PROSE})(?:(?!{_EXTENSION}\S?\s){_DIRECTORY_CHARACTER}|{_SPACE}(?={_DIRECTORY_CHARACTER}))"
    rf"{{1,{_MAX_NAME_LENGTH}}}+(?<![,=(\[{{])"
)
_POSIX_PATH = rf"{_POSIX_ROOT}(?:{_DIRECTORY}(?:\\?/)+)*+"
_WINDOWS_PATH = rf"{_WINDOWS_ROOT}(?:{_DIRECTORY}[\\/]+)++|(?=\w:){_WINDOWS_ROOT}"
# Up to a file name with a known extension, directories may hold anything but a sign that the path has ended.
_ROOT = rf"(?:{_WINDOWS_ROOT}|{_POSIX_ROOT})"
_PATH_END = rf"""["|<>`]|{_EXTENSION}(?![\w.\\/-])|[\s,:;=('*\[{{]{_ROOT}| -[\w-]+[ =]|(?:/s|\d/\d+),? |'[,:)\]]"""
_FILE_NAME = rf"{_CHARACTER}{{1,{_MAX_NAME_LENGTH}}}{_EXTENSION}"
_FILE_PATH = rf"{_ROOT}(?=\S)(?:(?!{_PATH_END}).){{1,1024}}[\\/](?={_FILE_NAME})"
# So may those of a path that fills a pair of quotation marks.
_QUOTED_PATH = rf"""(?<=["'`]){_ROOT}(?=\S)(?:(?!{_PATH_END}|'\B).){{1,1024}}[\\/](?={_CHARACTER}++["'`](?!\w))"""
# Without a root, only a data file's extension or a home directory tells a path from "and/or" or "docs/gpu.md".
_SEGMENT = rf"(?:{_CHARACTER}{{1,{_MAX_NAME_LENGTH}}}+[\\/]+)"
_RELATIVE_PATH = (
    # "before.json/after.json" names two files, and "total/np.log(2)" is a division.
    rf"(?!-|{_FILE_NAME}/{_FILE_NAME}){_SEGMENT}{{1,64}}+(?={_CHARACTER}+{_DATA_EXTENSION}(?![(\[]))"
    rf"|(?!-){_SEGMENT}{{2,64}}+(?=[^\W\d]+ {_CHARACTER}+\.gguf)"
    rf"|(?!-)\\*(?:[\w.-]{{1,64}}+[\\/]+){{0,8}}?(?:home|Users)[\\/]+(?:{_DIRECTORY}[\\/]+)++"
    r"|(?<=llama\.cpp \()[^()\n]{1,1024}[\\/]"  # an engine's name
)
# A URL ends before a parameter whose value is a path.
_URL_TAIL = rf"""(?:(?!(?<==){_ROOT})[^\s<>"'])++"""
# These are the same for every user, and commands need them whole.
_PUBLIC_ADDRESS = (
    r"(?:(?:git\+)?https?://|(?:hf|tcp|wss?)://|(?:git\+)?ssh://git@|(?:www\.)?(?:github\.com|huggingface\.co|hf\.co)/)"
    rf"{_URL_TAIL}"
)
REPOSITORY_FILE = r"\w[\w-]*/[\w.-]+:(?:\w[\w.-]*/)?[\w.-]+\.gguf"
_SYSTEM_PATH = (
    rf"(?![\w/.*-]{{0,1024}}(?:{_HOME_ROOT}|{_DATA_EXTENSION}))"
    r"(?:/(?:proc|sys|dev(?!/shm)|v1|api|slots|usr/local/cuda[\d.-]*|opt/rocm)/[\w/.*-]+"
    r"|/models/(?:un)?load\b(?![\w/.-])|/[a-z][\w-]*(?= )"  # no lowercase top-level directory has a space in it
    r"|(?:/etc|(?:/usr)?/s?bin|\./(?:llama\.cpp/)?build/bin)/[\w.-]++(?!/))"
)
_PATH = re.compile(
    rf"(?P<public>https?://{_URL_TAIL}|{_START}(?:{_PUBLIC_ADDRESS}|{REPOSITORY_FILE}|{_SYSTEM_PATH})"
    # Chinese and Japanese put no space before a path.
    rf"|(?<![\w/\\])[\u3040-\u9fff]++(?={_HOME_ROOT}))"
    rf"|(?P<directory>(?:{_START}|(?={_HOME_ROOT}))(?:{_FILE_PATH}|{_QUOTED_PATH}|{_WINDOWS_PATH}|{_POSIX_PATH})"
    rf"|(?:{_START}|(?<=[<)\]}}-]/))(?:{_RELATIVE_PATH}))"
    # A final "Bob Smith" has no separator after it: only a closing quotation mark or capitals show where it ends.
    rf"(?P<name>{_CHARACTER}*+)"
    rf"""(?P<surname>(?: \w+){{1,2}}(?=["'`>](?!\w))|(?:\\? [^\W\da-z_]{_CHARACTER}*+(?![\\/]|:[\\/]))*)"""
    r"(?P<last_word>(?: [^\W\d_]++(?=[.,:;)\]]*(?:\r|(?m:$))|[.,:;)\]] | [|&]))?)"
)
_URL_CREDENTIALS = re.compile(r"(?<=://)(?!git@)[^\s/@]{1,255}@")
_PERCENT_ENCODED_PATH = re.compile(r"(?i)(?<![\w%])(?:[a-z]{1,9}(?::|%3A))?%(?:2F|5C)[\w.~%+-]+")
# The defaults of Debian, Git Bash, Fedora and macOS.
_SHELL_PROMPT = re.compile(r"(?<![\w.-])[\w.-]{1,64}@[\w.-]{1,64}(?=:[~/]| MINGW\d| \S{1,255}(?:\][$#]| %)(?!\S))")
_USER_DIRECTORIES = re.compile(
    r"(?i)(?:^|[\\/])(?:homes?\d*|users?|u|people|staff|scratch\d*|work|data|media|Documents and Settings)[\\/]+$"
)
# Only Windows allows a space in a user's directory.
_WINDOWS_USER_DIRECTORIES = re.compile(r"(?i)\b[a-z]:?[\\/]+Users[\\/]+$")


def redact_text(text: str) -> str:
    """Replace each path with its file name. A user's directory becomes "~", and any other directory "…/".

    A bare user name stays, since it may be an ordinary word such as "root" or "max".
    """
    host = socket.gethostname()
    text = _URL_CREDENTIALS.sub("", text)
    text = _SHELL_PROMPT.sub(lambda match: "user@this-machine" if match[0].endswith(f"@{host}") else "user@host", text)
    text = _PERCENT_ENCODED_PATH.sub(_shorten_encoded_path, text)
    text = _PATH.sub(_shorten_path, text)
    if user := _get_user_name():
        text = re.sub(rf"(?<=-of-){re.escape(user)}\b|\b{re.escape(user)}(?=@\w)", "user", text)
    return text if host.isalpha() else re.sub(rf"\b{re.escape(host)}\b", "this-machine", text)


def _shorten_encoded_path(match: re.Match[str]) -> str:
    path = unquote(match[0])
    shortened = _PATH.sub(_shorten_path, path)
    return match[0] if shortened == path else quote(shortened, safe="")


def _shorten_path(match: re.Match[str]) -> str:
    if match["public"]:
        return match[0]
    directory, name = match["directory"], match["name"]
    is_file = bool(re.search(_EXTENSION, name))
    is_user_directory = _USER_DIRECTORIES.search(directory) or name == _get_user_name() or _is_home(directory + name)
    if name and not is_file and is_user_directory:
        is_surname = not match["surname"] and _WINDOWS_USER_DIRECTORIES.search(directory)
        return "~" if is_surname else f"~{match['last_word']}"
    if re.fullmatch(r"\.?[\\/]+", directory):  # a division, a slash command, or a file with no directory to hide
        return match[0]
    return (name or "…/") + match["surname"] + match["last_word"]


def _get_user_name() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return None


def _is_home(path: str) -> bool:
    with suppress(RuntimeError):
        return path == str(Path.home())
    return False
