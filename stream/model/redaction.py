"""Takes passwords, tokens and keys out of text, and leaves the rest as it is.

A secret is known by the name before it, by its place in a URL, or by its own shape.
"""

import functools
import re
import shlex
from collections.abc import Iterator, Sequence

from .secret_names import has_other_meaning, is_doubtful_name, is_secret_name

REDACTED = "REDACTED"  # which needs no quotes in a shell, and leaves a URL valid
_COMMAND_BYTES = 1023  # where the collector cuts a command
_RELAYED_CHARS = 256  # where a host cuts it for its hub

Range = tuple[int, int]

_PREFIXES = (
    r"hf_|api_org_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_(?:live|test)_|xox[abeprs]-|xapp-|nvapi-"
    r"|wandb_v1_|pypi-|npm_|gsk_|xai-|r8_|tskey-|hvs\.|dckr_pat_|ya29\.|AIza|dapi"
)
# In each, the group is the secret.
_SHAPES = (
    # The long run of letters and digits tells a token from a name such as hf_model_name_or_path.
    rf"(?<![\w-])((?:{_PREFIXES})(?=[\w-]{{0,200}}?[A-Za-z0-9]{{16}})[\w-]+(?:\.[\w-]{{8,}})*)",
    r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b",
    r"(?<![\w-])(eyJ[\w-]{8,}(?:\.[\w-]*){1,4})",
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----((?s:.+?))(?=-----END|\Z)",
    r"\b[Bb]earer +(?![a-z]{1,15}(?![\w~+/=-]))([\w.~+/=-]+)",
    r"(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks|telegram\.org(?=/bot))/([\w:/-]+)",
    r"webhook\.office\.com/\w+/([\w@/-]+)",
    r"(?i)notify\W{1,8}(https?://[^\s'\"]+)",  # our own webhook, which can be any URL
    r"jdbc:oracle:\w+:\w+/([^\s@]+)@",
    # A database's password that begins like a port.
    r"(?:sql|postgres|mongo|redis|amqp)[\w+]{0,20}://[^\s/:@]+:(\d+[/,][^\s@?=:]*)@",
    r"(?i)[?&](?:sig|signature|x-\w+-signature|code)=([^\s&#'\"]+)",
    # user:password@host with no scheme, but not image:tag@sha256 or ndcg:recall@10.
    r"(?<![^\s='\"])[\w.-]+:(?!//)([^\s/@'\"]{1,200})@(?!sha256:)(?:[A-Za-z]|\d+\.\d+\.)",
)
# Programs whose secret has no name, or one that says nothing.
_BEFORE_A_SECRET = re.compile(
    r"\bwandb login(?: --relogin)? (?!-)|\bsshpass -p ?"
    r"|--notify (?=\s*(?i:https?)://)"
    r"|\b(?:docker|podman) login\b[^;&|\n]{0,200}? -p ?"
    r"|\b(?:mysql\w*|mariadb)\b[^;&|\n]{0,200}? -p(?=\S)|\bredis-cli\b[^;&|\n]{0,200}? -a "
    r"|\becho (?:-n )?(?=[^;&|\n]{1,200}\|[^;&|\n]{0,200}--(?:password-stdin|with-token))"
    r"|\bcurl\b[^;&|\n]{0,200}? (?:-u ?|--user[ =])['\"]?[^\s:]{0,200}:"
)
_URL = re.compile(
    r"(?<![\w+])(?P<scheme>[\w+]+)://(?P<user>[^\s/:?#'\"]*)"
    # A password may have any sign in it, but a port with a path is none.
    r"(?::(?!\d+[/?,])(?P<password>(?:(?!://|['\"][,:\]}])\S)*))?@"
)
# In these, a user with no password is a name. In others it is a token.
_HAS_USERS = re.compile(r"ssh|ftp|scp|rsync|postgres|sql|maria|mongo|hdfs|abfs|wasb|oci|^hf$")
_TOKEN_CHARS = 20

_NAME = r"(?P<name>-{0,2}[A-Za-z_][\w.-]*+)"
_NAMED = re.compile(
    rf"(?<![\w.-]){_NAME}(?P<close>\\*['\"]\]?)?(?P<sign>[ \t]*(?:=(?!=)|:(?!//|:)|,)[ \t]*|[ \t]+)"
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|digest|negotiate|apikey) +")
_VALUE = re.compile(
    r"""(?sx)
    [bfr]?(\\+["']|'"'"'|'\\'')(?P<escaped>.*?)(?:\1|\Z)
    | [bfr]?'(?P<single>(?:'"'"'|'\\''|\\.|[^'])*+)
    | [bfr]?"(?P<double>(?:\\.|[^"])*+)
    | \[(?P<list>[^\]]*+)\](?![^\s,;)}\]'"]) | \{(?P<map>[^}]*+)\}(?![^\s,;)}\]'"])
    | \((?P<tuple>[^)]*+)\)(?![^\s,;)}\]'"])
    | (?P<variable>\$\{[^}]{0,200}\})
    # It ends where the next field begins, and before the signs that close what is around it.
    | (?P<bare>(?:(?![,;&][\w.-]{1,64}[=:]|,["']|&&|\|\||[,;)}\]'"]{1,16}(?:\s|\Z))(?:\\.|\S))++)
    """
)
_NO_SECRET = re.compile(
    r"|(?i:true|false|none|null)|\$\{?[A-Z_]+\}?|\$\{oc\.env:\w+\}|os\.(?:environ|getenv)\b.*"
    r"|</?\|?\w+\|?>|(?:~|\.{0,2})/[\w./-]+\.(?:json|pem|key|txt|ya?ml|env)"
)
_FLAG = re.compile(r"--(?:[a-z][a-z0-9_.-]*(?:=.*)?)?|-[A-Za-z]{1,2}|[;&|]+", re.DOTALL)
_WORD = re.compile(r"""['"]?([\w+/=-]{1,512}+)(?![\w+/=-]|\.\w)""")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z0-9]{12})[\w+/=-]{16,}")

_ASSIGNMENT = re.compile(rf"[+~]*{_NAME}(?:=|: )")
_SPACED_PASSWORD = re.compile(r"[^\s:]*://[^\s/:@]*:(?!\d+\b)([^/@]*)@")
_TAKES_A_VALUE = re.compile(r"-|[A-Z_]+\.[A-Z_.]+$")  # a flag, or an option of yacs
_TAKES_A_PAIR = re.compile(r"--(?:set|env|opts)")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]{0,4}c|--wrap|--command")
_CUT_SECRET = re.compile(
    rf"(?:://|(?<![\w-])(?={_PREFIXES}|AKIA|ASIA|eyJ))([^\s/@]*|\S*:[^\s@]*)\Z"
)
_COMPILED_SHAPES = tuple(map(re.compile, _SHAPES))


def redact(text: str) -> str:
    """For any text, such as a script or an exception's message."""
    return _without(text, list(_secrets_in(text)))


@functools.lru_cache(maxsize=1024)  # a hub is told a command again with every batch
def redact_command(command: str) -> str:
    """For a command as `shlex.join` writes it, which may have been cut short."""
    if (words := _split(command)) is None:
        return redact(command)
    size = len(command.encode(errors="replace"))
    clean = redact_arguments(words, size >= _COMMAND_BYTES or len(command) == _RELAYED_CHARS)
    return command if clean == words else shlex.join(clean)


def redact_arguments(words: Sequence[str], is_cut: bool = False) -> list[str]:
    """Here a value is known to end with its argument, whatever spaces or quotes it has."""
    clean: list[str] = []
    # After a secret's flag, the first value is a secret, and so are later ones that look random.
    is_awaited = is_in_values = False
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        spans = list(_secrets_in(word))
        is_in_values = is_awaited or (is_in_values and bool(_RANDOM.fullmatch(word)))
        is_in_values &= not _FLAG.fullmatch(word)
        if is_in_values:
            spans += _value(word, 0, len(word), before)
        elif not _TAKES_A_SCRIPT.fullmatch(before):
            spans += _whole_values(word)
        if is_cut and at == len(words) - 1 and (cut := _CUT_SECRET.search(word)):
            spans.append(cut.span(1))
        clean.append(_without(word, spans))
        is_name = bool(re.fullmatch(_NAME, word)) and not is_in_values
        takes_a_value = bool(_TAKES_A_VALUE.match(word) or _TAKES_A_PAIR.fullmatch(before))
        is_awaited = is_name and is_secret_name(word) and takes_a_value
        is_in_values |= is_name and (is_secret_name(word) or is_doubtful_name(word))
    return _without_unnamed(clean)


def _split(command: str) -> list[str] | None:
    for closing in ("", "'", '"'):
        try:
            return shlex.split(command + closing)
        except ValueError:
            continue
    return None


def _whole_values(word: str) -> Iterator[Range]:
    start = 0
    while assignment := _ASSIGNMENT.match(word, start):  # as in --env=KEY=value
        start = assignment.end()
        if is_secret_name(assignment["name"]):
            yield from _value(word, start, len(word), assignment["name"])
    if url := _SPACED_PASSWORD.match(word):
        yield url.span(1)


def _without_unnamed(words: list[str]) -> list[str]:
    """What only the program's name, in an earlier argument, shows to be a secret."""
    starts = {found.end() for found in _BEFORE_A_SECRET.finditer(" ".join(words))}
    clean, offset = [], 0
    for word in words:
        own = (start - offset for start in starts if 0 <= start - offset < len(word))
        clean.append(_without(word, [(at, len(word)) for at in own if " " not in word[:at]]))
        offset += len(word) + 1
    return clean


def _secrets_in(text: str) -> Iterator[Range]:
    for shape in _COMPILED_SHAPES:
        yield from (found.span(1) for found in shape.finditer(text))
    for found in _BEFORE_A_SECRET.finditer(text):
        yield from _value(text, *_value_at(text, found.end()))
    for url in _URL.finditer(text):
        if url["password"] is None:
            is_token = not _HAS_USERS.search(url["scheme"].lower())
        else:
            is_token = url["password"] in ("", "x-oauth-basic") or len(url["user"]) >= _TOKEN_CHARS
            yield from _value(text, *url.span("password"))
        if is_token:
            yield url.span("user")
    at = 0
    while named := _NAMED.search(text, at):
        spans = list(_named_value(text, named))
        yield from spans
        at = spans[0][1] if spans else named.end()


def _named_value(text: str, named: re.Match[str]) -> Iterator[Range]:
    name, is_secret = named["name"], is_secret_name(named["name"])
    if not (is_secret and _has_a_value(text, named)):
        word = _WORD.match(text, named.end())
        if word and _RANDOM.fullmatch(word[1]) and (is_secret or is_doubtful_name(name)):
            yield word.span(1)
        return
    start, end = _value_at(text, named.end())
    sign, is_bare = named["sign"].strip(), text[start - 1] not in "'\"[{("
    if (sign in ("", ",") or named["sign"] == "= ") and _FLAG.fullmatch(text, start, end):
        return
    if sign and is_bare and not named["close"]:
        if text.endswith(("'", '"'), 0, named.start()):  # as in '--password=a b'
            end = max(end, _value_at(text, named.start() - 1)[1])
        elif name.lower() == "cookie":
            end = start + len(text[start:].partition("\n")[0])
    yield from _value(text, start, end, name)


def _has_a_value(text: str, named: re.Match[str]) -> bool:
    """In a sentence, a path or a list, what follows a name is not its value."""
    name, is_quoted = named["name"], bool(named["close"])
    match named["sign"].strip():
        case "=":
            return True
        case ":":  # but not "missing key: weight"
            return is_quoted or not (name.lower() == "key" or text.endswith("/", 0, named.start()))
        case ",":  # as in ["--token", "x"] and setdefault("HF_TOKEN", "x")
            return is_quoted and (name.startswith("-") or name.isupper())
        case _:
            return name.startswith("-")


def _value_at(text: str, start: int) -> Range:
    """Where the value that begins here lies, within its quotes."""
    scheme = _SCHEME.match(text, start)
    found = _VALUE.match(text, scheme.end() if scheme else start)
    return found.span(found.lastgroup or 0) if found else (start, start)


def _value(text: str, start: int, end: int, name: str = "") -> Iterator[Range]:
    if scheme := _SCHEME.match(text, start, end):
        start = scheme.end()
    if not (_NO_SECRET.fullmatch(text, start, end) or has_other_meaning(name, text[start:end])):
        yield start, end


def _without(text: str, spans: list[Range]) -> str:
    pieces, kept_from = list[str](), 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start > kept_from or not pieces:
            pieces += [text[kept_from:start], REDACTED]
        kept_from = max(kept_from, end)
    return "".join(pieces) + text[kept_from:]
