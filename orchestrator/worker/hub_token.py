"""Takes the driver's token for the Hugging Face hub to the workers, and keeps it from any other host than its hub."""

import logging

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "HF_TOKEN"
ENDPOINT_VARIABLE = "SWEEP_HUB_ENDPOINT"  # the hub that the driver's token is for
WITHHELD_WARNING = (
    "A worker's HF_ENDPOINT names another hub than the driver's, so it is not given the driver's token. "
    "If its hub needs one, set resources.env.HF_TOKEN."
)


def variables_for_workers() -> dict[str, str]:
    """Return the token that this process would send to its hub, with that hub's address, or nothing if it has none.

    The token is that of HF_TOKEN, or else the one that `hf auth login` has saved.
    """
    try:
        from huggingface_hub import constants, get_token

        token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    except Exception as error:  # public repositories need none, and the workers may have their own
        log.debug("The hub's token cannot be read (%s).", type(error).__name__)
        return {}
    if not token:
        return {}
    return {TOKEN_VARIABLE: token, ENDPOINT_VARIABLE: constants.ENDPOINT}


def withhold_from_other_hub(variables: dict[str, str]) -> bool:
    """Take the driver's token out of a trial's variables if this worker uses another hub. Return whether it does."""
    drivers_endpoint = variables.pop(ENDPOINT_VARIABLE, None)
    if drivers_endpoint is None:
        return False
    from huggingface_hub import constants

    if drivers_endpoint == constants.ENDPOINT:
        return False
    del variables[TOKEN_VARIABLE]
    return True
