"""Defines the keys under `data` that all built-in recipes have."""

from collections.abc import Collection

from orchestrator.core.config import Section, Text, key

# The version that goes into the fingerprint of a trial's data. Checkpoints hold that fingerprint, so this must stay
# as it is when only the format of prepared data changes.
FINGERPRINT = 1
SPLITS = ("train", "validation", "test")


class Data(Section):
    """The keys that say where the training, validation and test data come from."""

    path: Text | None = key(None, "A hub data set or a folder. The next three then name splits or files in it.")
    revision: Text = key("main", "A branch, tag or commit of a hub data set. It is pinned at a sweep's first run.")
    train: Text | list[Text] | None = key(
        None, "A file, a folder, a glob or a list of them, local or `s3://`. With `path`, by default the split `train`."
    )
    validation: Text | list[Text] | None = key(
        None, "Likewise. With `path`, by default the split `validation`, where it exists."
    )
    test: Text | list[Text] | None = key(
        None, "Likewise, but never by default. Rows that neither train nor select, on which the winner is scored."
    )
    skip_invalid: bool = key(False, "Leave unusable rows out, and warn of how many. By default they are an error.")
    validation_fraction: float = key(0.1, "The share held out when there is no validation data.", gt=0, lt=1)
    train_on_validation: bool = key(False, "Also train on the validation rows.")

    def shaping(self, names: Collection[str], only_if_set: Collection[str]) -> dict[str, object]:
        """Return the values of the keys in `names`, to go into the fingerprint by which a checkpoint knows its data.

        The keys in `only_if_set`, and `skip_invalid`, are left out while they are empty or false. Checkpoints whose
        fingerprint was made without those keys can then still be resumed.
        """
        unset = {name for name in (*only_if_set, "skip_invalid") if not getattr(self, name)}
        return self.model_dump(include=set(names) - unset)
