"""The lazy gradient: a table's `.grad` that is summed only by the step."""

from dense_emb._lazy import handlers as _handlers  # noqa: F401 - fills `gradient.HANDLERS`
