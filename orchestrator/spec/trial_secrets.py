"""Works out which of a trial's keys hold a secret, and what stands for it in the trial's id."""

from collections.abc import Mapping
from typing import Any

from orchestrator.core.errors import SpecError
from orchestrator.core.redaction import Redactor, hide_passwords, is_credential_name
from orchestrator.core.values import flatten, is_within, to_plain
from orchestrator.spec import written_secrets
from orchestrator.spec.references import Resolver, SecretlessResolver

VARIABLES = "resources.env."


def stand_ins(resolved: Mapping[str, Any], resolver: Resolver, redact: Redactor) -> dict[str, Any]:
    """Return each key that holds a secret, with a value that is the same whatever the secret is.

    `resolved` is what `resolver` has given for the trial's keys, and `redact` knows the secrets that the spec writes
    out. The secrets that are found are added to the resolver's.
    """
    secretless_values = {}
    if resolver.secrets:
        redact_read = Redactor(resolver.secrets)  # a needed sweep hands a secret on as a plain value
        secretless = SecretlessResolver(resolver.settings, resolver.defaults, resolver.upstream)
        for key in resolver.hidden & resolved.keys():
            try:
                secretless_values[key] = redact_read.data(secretless.value(key))
            except SpecError:  # the key takes the secret apart, which cannot be done with its name
                secretless_values[key] = to_plain(resolver.settings[key].value)

    values = {}
    for key, value in resolved.items():
        stand_in = written_secrets.hide(key, secretless_values.get(key, value), redact)
        if stand_in is value or stand_in == value:
            continue
        values[key] = stand_in
        for _, leaf in written_secrets.leaves(value, key):
            resolver.secrets |= redact.found_in(str(leaf))
    return values


def counted_values(validated: Mapping[str, Any], stand_in_by_key: Mapping[str, Any]) -> dict[str, Any]:
    """Return a trial's validated values as they count in its id, so that a renewed credential leaves the id as it is.

    A param counts by its stand-in, and a variable with a credential's name does not count. Any other key counts without
    the passwords of its addresses.
    """
    params = {key: to_plain(value) for key, value in stand_in_by_key.items() if is_within(key, "params")}
    variables = [key for key in stand_in_by_key if key.startswith(VARIABLES)]
    left_out = [*params, *(key for key in variables if is_credential_name(key.removeprefix(VARIABLES)))]
    values = {key: _without_passwords(value) for key, value in validated.items() if not is_within(key, left_out)}
    return values | flatten(params)


def command_line_message(key: str, secrets: Mapping[str, str]) -> str:
    """Return the refusal of a secret in a program's arguments. `secrets` are those of the trial, by their reference."""
    references = [reference for reference in secrets if reference.startswith("${") and reference.endswith("}")]
    name = references[0].removesuffix("}").partition(":")[2] if len(references) == 1 else "NAME"
    way_out = f'Pass it as a variable, with resources.env: {{{name}: "${{env:{name}}}"}}, and read that in the program.'
    if is_within(key, "params"):
        way_out += " Or pass all params with `arguments: env` or `arguments: json_file`."
    if references:
        way_out += " If it is no secret, give its variable a name that is not a credential's."
    return f"{key} holds a secret, which any user of the machine could read on the trial's command line. {way_out}"


def _without_passwords(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_passwords(item) for item in value]
    return hide_passwords(value) if isinstance(value, str) else value
