from orchestrator.core.error_text import error_summary


def test_the_gist_of_a_failure_is_its_exception_and_not_the_advice_after_it():
    lines = "The script exited with status 1. Its last lines:\nKeyError: 'lr'\nSet HYDRA_FULL_ERROR=1 for more."
    assert error_summary(lines) == "KeyError: 'lr' (the script exited with status 1)"
