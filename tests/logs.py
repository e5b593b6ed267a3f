"""Our lines in a run's log, for environments with or without transformers."""


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "minimoment"]
