"""Reporting the fields of a libffm, libsvm or Vowpal Wabbit log that a model does not have."""

from dlfm_jax.config import DataConfig
from dlfm_jax.data.column_roles import list_configured_columns
from dlfm_jax.data.log import Log
from dlfm_jax.errors import format_suggestion

_MAX_LISTED_FIELDS = 20
_MAX_LISTED_NAME_LENGTH = 60


def check_unknown_fields(log: Log, data_config: DataConfig) -> list[str]:
    """Find the fields whose tokens a model drops, because its training log did not have them.

    A table's extra columns are not reported: ids and other metadata are usual there, and a missing field is an error.

    Args:
        log: The log to score. In a token format, this needs a pass unless the log has been read.
        data_config: The model's `data` section. A field that it names under any key, such as `ignore`, is known.

    Returns:
        One warning that names the fields, or an empty list.
    """
    if not log.has_tokens:
        return []
    known_names = set(list_configured_columns(data_config)).union(*(source.columns for source in log.sources))
    names = [name for name in log.column_names if name not in known_names]
    if not names:
        return []
    listed_names = [repr(name[:_MAX_LISTED_NAME_LENGTH]) for name in names[:_MAX_LISTED_FIELDS]]
    if len(names) > _MAX_LISTED_FIELDS:
        listed_names.append(f"and {len(names) - _MAX_LISTED_FIELDS} more")
    noun = "namespace" if log.format == "vw" else "field"
    subject = f"the {noun} {listed_names[0]}" if len(names) == 1 else f"the {noun}s {', '.join(listed_names)}"
    fields_by_folded_name = {name.casefold(): name for name in data_config.field_names}
    spelling = fields_by_folded_name.get(names[0].casefold(), names[0])
    suggestion = format_suggestion(spelling, data_config.field_names) if len(names) == 1 else ""
    return [f"{log} has {subject}, unknown to the model, which ignores those features.{suggestion}"]
