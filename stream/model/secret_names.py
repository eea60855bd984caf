"""Tells from the name of a flag, a variable or a field whether its value is a secret."""

import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"\w*(?:password|passwd|passphrase|passcode|secret|credential)s?"
    r"|creds|(?:db|pg|sql|redis|root|admin)(?:pass|pwd?)|authorization|cookies?|bearer|jwt|webhook"
)
# A key or a token of one of these is a secret, whatever else its name has.
_OF_A_SERVICE = re.compile(
    r"(?:\w*(?:api|auth|access|secret|private)|hf|hub|huggingface|wandb|github|gh|gitlab|slack|bot"
    r"|openai|anthropic|session|security|refresh|license|encryption|signing|account|master|admin)"
    r"(?:key|token)s?"
)
# After such a word, these say where the secret is or what it is like.
_ABOUT_A_SECRET = re.compile(
    r"file|path|dir|name|env|var|stdin|fd|type|header|field|len|length|size|ttl|expiry|count|mode"
)
# These are secrets as a name's last word, unless the word before gives their other meaning.
_OTHER_MEANINGS = {
    "token": re.compile(
        r"pad|padding|[be]o[stdi]|unk|unknown|mask|sep|cls|stop|start|end|special|blank|image|img"
        r"|video|audio|placeholder|initializer|instance|class|prefix|suffix|sentinel|think|per"
        r"|next|first|last|new|max|min|num|n|multi|single|drop|by|to|batch|split|sub"
    ),
    "key": re.compile(
        r"text|input|output|label|target|source|prompt|response|answer|question|content|caption"
        r"|image|img|video|audio|messages?|chosen|rejected|reward|obs|action|feature|column|col"
        r"|field|data|dataset|json|jsonl|meta|metadata|metric|monitor|loss|score|sort|group|split"
        r"|join|index|id|primary|foreign|partition|shard|cache|dict|state|model|ckpt|checkpoint"
        r"|config|task|stage|cond|ema|param|object|s|rng|prng|public|pub|query|per|by|num|n"
        r"|routing|kv|latent"
    ),
    "pass": re.compile(
        r"forward|backward|single|multi|one|two|first|second|last|low|high|band|per|num|n|compiler"
    ),
    "auth": re.compile("use"),
    "pwd": re.compile("old"),
    "pw": re.compile("pos"),
    "pat": re.compile("file|name|glob|regex|match|include|exclude"),
}
_ORDINARY_VALUES = {
    "key": re.compile(r"\d{1,4}|[a-z]{1,12}(_[a-z]{1,12})*"),
    "token": re.compile(r"-?\d{1,4}"),
}
_ENCODINGS = ("value", "str", "string", "b", "base", "hex", "json")  # digits are no part of a word
_DOUBTFUL = re.compile(r"tokens?|keys?|auth|login")


def is_doubtful_name(name: str) -> bool:
    """Whether its value is a secret if it looks random, as for TOKEN_PROD or --wandb."""
    words = [word.lower() for word in _WORD.findall(name)]
    return any(map(_DOUBTFUL.fullmatch, words)) or is_secret_name(f"{''.join(words)}key")


def has_other_meaning(name: str, value: str) -> bool:
    """As in `--answer-key solution` and `ignore_token=-100`: no service issues such a secret."""
    words = [word.lower() for word in _WORD.findall(name)]
    if (
        len(words) < 2
        or any(map(_ALWAYS.fullmatch, words))
        or _OF_A_SERVICE.fullmatch("".join(words[-2:]))
    ):
        return False
    return words[-1] in _ORDINARY_VALUES and bool(_ORDINARY_VALUES[words[-1]].fullmatch(value))


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    # In a.b.c, the last part names the value, and those before it only help to read that.
    first = len(_WORD.findall(name.rpartition(".")[0]))
    while words and words[-1] in _ENCODINGS:
        words.pop()
    if not words or words[0] in ("no", "ask") or name == "PWD":
        return False
    for at in range(min(first, len(words) - 1), len(words)):
        word, pair = words[at], "".join(words[max(at - 1, 0) : at + 1])
        if _ALWAYS.fullmatch(word) or any(map(_OF_A_SERVICE.fullmatch, (word, pair))):
            return at == len(words) - 1 or not _ABOUT_A_SECRET.fullmatch(words[-1])
    if words[-1].endswith("token") and words[-1] != "token":  # written as one word
        words[-1:] = words[-1].removesuffix("token"), "token"
    if (other_meanings := _OTHER_MEANINGS.get(words[-1])) is None:
        return False
    return len(words) == 1 or not other_meanings.fullmatch(words[-2])
