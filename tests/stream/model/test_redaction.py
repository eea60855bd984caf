"""In each case, @@ stands where the secret is: it must go, and all else must stay."""

import shlex
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kinestream.stream.model.process import Process
from kinestream.stream.model.redaction import REDACTED, redact, redact_command

RANDOM = "Zq7Lm2Xv9Rt4Wb8Nc3Kd6Hf1Js5Gp0Ya"
FLAGS = [
    *("--hf-token", "--hub_token", "--token", "-token", "--password", "--db-pass", "--pwd"),
    *("--api-key", "--apiKey", "--apikey", "--wandb_key", "--key", "--client-secret", "--auth"),
    *("--aws-secret-access-key", "--use_auth_token", "--credentials", "--api-keys", "--token2"),
    *("--trainer.logger.init_args.api_key", "--github-pat", "--password-b64", "--acmetoken"),
]
VARIABLES = [
    *("HF_TOKEN", "WANDB_API_KEY", "PGPASSWORD", "SECRET_KEY_BASE", "OPENAI_API_KEY_PROD"),
    *("MYSQL_PWD", "logger.wandb.api_key", "+db.password", "++hub.token", "KINESTREAM_TOKEN"),
    *("--env=HF_TOKEN", "-Dhttp.proxyPassword", "api.key", "db.password.value"),
]
INSIDE = [
    "postgres://u:@@@host:5432/db",
    "--db=postgresql+psycopg2://u:@@@host/db?sslmode=require",
    "redis://:@@@cache:6379/0",
    "postgres://me@corp:@@@host/db",
    "https://@@@github.com/org/repo.git",
    "nats://@@@a:4222,nats://u:@@@b:4222",
    "u:@@@tcp(host:3306)/db",
    "https://b.s3.amazonaws.com/k?X-Amz-Credential=@@&X-Amz-Expires=60&X-Amz-Signature=@@",
    "https://a.blob.core.windows.net/c?sv=2024&sig=@@&sp=r",
    "http://127.0.0.1:9477/?token=@@",
    "https://hooks.slack.com/services/@@",
    "jdbc:sqlserver://h;user=sa;password=@@;encrypt=true",
    "host=db password=@@ dbname=runs",
    "model=gpt2,api_key=@@,max_tokens=5",
    "Authorization: Bearer @@",
    "Authorization: Basic @@",
    "X-Api-Key: @@",
    '{"lr": 0.1, "api_key": "@@", "max_tokens": 5}',
    '{"wandb":{"token":"@@"},"steps":3}',
    '{"pin": 1, "password": @@}',
    r'{"inner": "{\"secret\": \"@@\", \"lr\": 1}"}',
    "{'headers': {'Authorization': 'Bearer @@'}, 'lr': 1}",
    "{user: me, password: @@, lr: 1}",
]
SCRIPTS = [
    "HF_TOKEN=@@ python train.py --lr 3",
    "export WANDB_API_KEY='@@'; python train.py",
    'python train.py --password "@@" --lr 3 && echo done',
    "python train.py '--password=@@' --lr 3",
    "python train.py --token @@; echo done",
    "curl -H 'Authorization: Bearer @@' https://host/x",
    "curl -s -u me:@@ https://host/x",
    "wandb login @@ && python train.py",
    "docker login -u me -p @@ registry",
    "echo @@ | docker login --password-stdin",
    "python train.py --token @@&&echo done",
    "bash -c 'train --password '\"'\"'@@'\"'\"' --lr 3'",
    "mysql -u root -p@@ runs",
    'sh -c "python train.py --api-key \\"@@\\" --lr 3"',
    "import os; os.environ['HF_TOKEN'] = '@@'; import train",
    "os.environ.setdefault('HF_TOKEN', '@@')",
    "login(token='@@', add_to_git_credential=True)",
    "Command '['train', '--hf-token', '@@', '--lr', '3']' returned non-zero exit status 1.",
    "cannot connect to postgres://u:@@@host/db: refused; write to admin@example.org",
]
SHAPES = [
    *(prefix + RANDOM for prefix in ("hf_", "sk-", "sk-proj-a_b-", "ghp_", "github_pat_11A_")),
    *("glpat-" + RANDOM[:20], "AKIA" + RANDOM[:16].upper(), f"xoxb-12-34-{RANDOM}"),
    f"eyJhbGciOiJIUzI1NiJ9.eyJ{RANDOM}.{RANDOM}",
]
HEALTHY = [
    "python train.py --max-tokens 512 --tokenizer gpt2 --pad-token-id 0 --key-dim 64",
    "vllm serve org/model --max-num-batched-tokens 8192 --tokenizer-mode auto --max_new_tokens=9",
    "train --eos-token '</s>' --pad_token '[PAD]' --token-dropout 0.1 --cost-per-token 3",
    "train --num_key_value_heads 8 --text-key text --sort_key=length --keys a b --monkey 3",
    "train --token-file /run/token --password-file pw.txt --api-key-env OPENAI --secret-name db",
    "train --use-auth-token --lr 3 --use_auth_token True --token= --no-password host --token",
    "train --forward-pass fused --passes 2 --author me --signature serving_default --bypass x",
    "train model.key_dim=64 data.tokenizer.name=gpt2 auth.user=me secrets.dir=/run PWD=/work",
    "train --url http://localhost:8000/v1?q=a@b --init tcp://10.0.0.1:29500 --data s3://b/k@2",
    "train --repo ssh://git@github.com/o/r git@github.com:o/r.git --db postgres://me@host/db",
    "train --image nvcr.io/torch:25.1@sha256:0a1b torch:2@sha256:0a --metric ndcg:recall@10",
    "train --revision 0123456789abcdef0123456789abcdef01234567 hf://datasets/o/d@main/x",
    "train --tokenizer-revision 0123456789abcdef0123456789abcdef01234567 --cert a.key data",
    "train --hf_model_name_or_path x --run sk-learn-baseline-with-a-long-name hf_transfer",
    'train \'{"max_tokens": 5, "eos_token": "<eos>", "tokenizer": "gpt2"}\'',
    "sh -c 'python train.py --token $HF_TOKEN -p 8 -u && ssh -p 22 me@host'",
    "docker run -e HF_TOKEN -p 80:80 -u 1000:1000 image 'token=${oc.env:HF_TOKEN}'",
    "train --ground_truth_key answer ignore_token=-100 --credentials /home/me/gcp.json",
    "python -m pkg.auth tokenize.py /data/token:/data/key --master-port 29500",
]


def kept(*words):
    return shlex.split(Process(1, command=shlex.join(words)).command)


def filled(template, secret=REDACTED):
    return template.replace("@@", secret)


@given(
    st.sampled_from(FLAGS),
    st.sampled_from(VARIABLES),
    st.text(string.printable + "é", max_size=30).map("s3{}".format),
)
def test_a_named_value_goes_whole_whatever_it_holds(flag, variable, secret):
    words = ["env", f"{variable}=@@", "train", flag, "@@", "data", f"{flag}=@@", "--lr", "3"]
    assert kept(*(filled(word, secret) for word in words)) == list(map(filled, words))


@pytest.mark.parametrize("name", FLAGS + VARIABLES)
def test_each_name_is_known(name):
    assert kept("train", f"{name}=hunter2") == ["train", f"{name}={REDACTED}"]


@pytest.mark.parametrize("secret", ["hunter2", RANDOM])
@pytest.mark.parametrize("template", INSIDE + SCRIPTS)
def test_a_secret_inside_an_argument_or_a_text(template, secret):
    if template in INSIDE:
        assert kept("train", filled(template, secret), "-v") == ["train", filled(template), "-v"]
    assert kept("sh", "-c", filled(template, secret), "-v") == ["sh", "-c", filled(template), "-v"]
    assert redact(filled(template, secret)) == filled(template) == redact(filled(template))


@pytest.mark.parametrize(
    "template", [one for one in INSIDE + SCRIPTS if one.partition("@@")[2][:1] in ("'", '"', "\\")]
)
def test_a_quoted_secret_may_have_spaces_and_signs(template):
    assert redact(filled(template, "open; sesame, a=1 &b")) == filled(template)


@pytest.mark.parametrize("password", ["p@ss", "a/b+c", "a:b#c?d", "12ab", "two words", "it's"])
def test_a_password_in_a_url_need_not_be_escaped(password):
    assert kept("x", f"s3://id:{password}@bucket/k") == ["x", f"s3://id:{REDACTED}@bucket/k"]


@pytest.mark.parametrize(
    "template",
    [
        "vllm serve --api-key @@ @@ --port 1",
        "aws configure set aws_secret_access_key @@",
        "wandb login @@",
        "env TOKEN_PROD=@@ train --wandb @@ --mytoken=@@ DB.PASSWORD @@ SOLVER.LR 3",
        "sshpass -p @@ ssh host",
        "--dbpass @@ https://x.webhook.office.com/webhookb2/@@ jdbc:oracle:thin:me/@@@db",
        "curl -u me:@@ host",
        "git clone https://@@:@github.com/o/r",
    ],
)
def test_a_secret_that_its_place_gives_away(template):
    assert redact_command(filled(template, RANDOM)) == filled(template)


@pytest.mark.parametrize("secret", SHAPES)
def test_a_well_known_token_needs_no_name(secret):
    assert kept("train", secret, f"--x={secret}") == ["train", REDACTED, f"--x={REDACTED}"]
    assert redact(f"401 for '{secret}'. Try again") == f"401 for '{REDACTED}'. Try again"


def test_a_weak_password_goes_too():
    template = "train --env DB_PASSWORD @@ --set db.password @@ --api-key @@ postgres://u:@@@h/db"
    for secret in ("sesame", "1234", "2024/Xy9"):
        assert redact_command(filled(template, secret)) == filled(template)


def test_a_private_key():
    text = "-----BEGIN RSA PRIVATE KEY-----@@-----END RSA PRIVATE KEY----- is bad"
    assert redact(filled(text, f"\n{RANDOM}\n{RANDOM}\n")) == filled(text)


@pytest.mark.parametrize("limit", [1023, 256])
@pytest.mark.parametrize(
    "template",
    [
        *("--token @@", "postgres://u:@@@host", "https://@@@host", "s3://id:a/@@@bucket", "hf_@@"),
        *("""'{"token": "@@"}'""", "-c 'x --password '\"'\"'a @@'\"'\"''", "eyJ@@"),
    ],
)
def test_a_secret_that_is_cut_short(template, limit):
    for length in range(3, len(RANDOM)):
        end = " " + template.partition("@@")[0] + RANDOM[:length]
        clean = redact_command("train ".ljust(limit - len(end), "x") + end)
        assert RANDOM[:3] not in clean and clean.startswith("train xxx")


@pytest.mark.parametrize("command", HEALTHY)
def test_what_is_no_secret_stays(command):
    assert Process(1, command=command).command == command == redact(command)


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'token'",
        "Missing key: encoder.weight",
        "HF_TOKEN is not set, and the token is needed; give a password, or a bearer token",
        'File "auth.py", line 3, in get_token',
        "if token == other: raise",
    ],
)
def test_prose_about_secrets_stays(text):
    assert redact(text) == text


def test_a_title_that_holds_the_command():
    process = Process(1)
    process.name = process.command = "worker --password hunter2"
    assert process.name == process.command == f"worker --password {REDACTED}"


PIECES = [*"'\"\\ =:,@/-{}[]\n\ud800", "token", "--password", "://", "hf_", "-c", "a", "Bearer "]


@pytest.mark.fuzz
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_taken_and_a_secret_before_it_still_goes(text):
    for clean in (redact, redact_command):
        assert clean(f"x --token hunter2 {text}").startswith(f"x --token {REDACTED}")
