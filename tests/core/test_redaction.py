"""What counts as a secret, and how it is hidden."""

import io
import json
import random

import pytest

from orchestrator.core.redacted_stream import RedactedBytes, StreamRedactor
from orchestrator.core.redaction import Redactor, hide_passwords, is_credential_name, without_password
from orchestrator.core.values import format_value

CREDENTIALS = """
HF_TOKEN MY_TOKEN TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN PGPASSWORD OPENAI_KEY
MYSQL_PWD DB_PASS DB_PASS_PROD HF_TOKEN_2 API_KEY_OPENAI AWS_BEARER_TOKEN_BEDROCK SECRET_KEY_BASE SLACK_WEBHOOK_URL
GITHUB_PAT hf_token apiKey NGROK_AUTHTOKEN MLFLOW_TRACKING_PASSWORD AZURE_STORAGE_CONNECTION_STRING RAY_AUTH_TOKEN S3_KEY
"""
ORDINARY = """
MAX_TOKENS TOKENIZERS_PARALLELISM TOKENIZER PAD_TOKEN_ID EOS_TOKEN SORT_KEY PWD OLDPWD HF_TOKEN_PATH PASSWORD_FILE DATA
AWS_SHARED_CREDENTIALS_FILE GOOGLE_APPLICATION_CREDENTIALS SSH_AUTH_SOCK RAY_AUTH_MODE HF_HUB_DISABLE_IMPLICIT_TOKEN
TOKEN_BUDGET KEY_DIM MONKEY KEYBOARD PASSES BYPASS AUTHOR COST_PER_TOKEN SECRETS_DIR PATH _ PASS_AT_K
"""


@pytest.mark.parametrize("name", CREDENTIALS.split())
def test_name_of_a_credential(name):
    assert is_credential_name(name)


@pytest.mark.parametrize("name", ORDINARY.split())
def test_ordinary_name(name):
    assert not is_credential_name(name)


@pytest.mark.parametrize(
    "address",
    [
        "postgresql+psycopg://me:{}@host:5432/db",
        "redis://:{}@host",
        "postgresql://${{env:USER}}:{}@host",
        "postgresql://host/db?user=me&password={}&sslmode=require",
        "see 'http://a:80/x' and ['https://me:{}@b/c@d'].",
    ],
)
@pytest.mark.parametrize("password", ["x", "1234", "p%40ss", "p@ss:word", "ab/cd+ef"])
def test_the_password_of_an_address_is_hidden(address, password):
    assert hide_passwords(address.format(password)) == address.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/a@b",
        "http://[::1]:80/a@b",
        "ssh://git@host:path/x",
        "hf://datasets/me/name@main",
        "docker://ubuntu:22.04@sha256:0123",
        "postgresql://me:${env:PW}@host",
        "http://${env:HOST}:${env:PORT}/a@b",
        "https://host/x?key=name&max_tokens=5",
        json.dumps(["http://host:80\nme@b", "a@b"]),
    ],
)
def test_text_without_a_password_stays(text):
    assert hide_passwords(text) == text


def test_a_shortened_address_shows_no_part_of_its_password():
    assert format_value("postgresql://me:made-up-password@host/database", 26) == "postgresql://me:***@host/…"
    assert without_password("postgresql://me:ab/cd@host/db") == "postgresql://host/db"


def test_the_environment_gives_credentials_and_passwords_in_every_spelling(monkeypatch, tmp_path):
    variables = {"A_TOKEN": 'made"up/1', "DB": "x://me:made%40up2@h", "DATA": "/data/set-1", "SSH_KEY": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = f'made"up/1 made\\"up/1 made%22up%2F1 made@up2 made%40up2 /data/set-1 {tmp_path}'
    assert Redactor()(text) == "${env:A_TOKEN} " * 3 + f"*** *** /data/set-1 {tmp_path}"


def test_short_and_common_secrets_leave_metrics_and_text_whole():
    values = ["1", "loss", "password", "123456", "accuracy"]
    redact = Redactor({f"${{env:K{index}}}": value for index, value in enumerate(values)})
    text = "loss=0.123456 at step 1234567, wrong password, inaccuracy"
    assert redact(text) == text
    assert redact("pin 123456, accuracy") == "pin ${env:K3}, ${env:K4}"
    assert redact.data({"accuracy": "123456"}) == {"accuracy": "123456"}


def test_a_stream_is_redacted_alike_wherever_it_is_cut():
    redact = Redactor({"${env:A}": "made-up-1é-m", "${env:B}": "made-up-1é-more", "${env:C}": "two words 3"})
    words = ["made-up-1é-m", "made-up-1é-more", "two words 3", "made-", "x://me:pw@h ", " ", "\n", "two"]
    generator = random.Random(0)
    for _ in range(500):
        text = "".join(generator.choices(words, k=8))
        target = io.BytesIO()
        stream = RedactedBytes(target, StreamRedactor(redact))
        source = io.BytesIO(text.encode() + b" \xff")
        while piece := source.read(generator.randint(1, 9)):
            stream.write(piece)
        stream.finish()
        assert target.getvalue() == redact(text).encode() + b" \xff"


def test_a_prompt_is_not_held_back():
    assert StreamRedactor(Redactor({"${env:A}": "made-up-1"})).feed("(Pdb) ") == "(Pdb) "
