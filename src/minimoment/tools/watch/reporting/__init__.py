"""From a folder of records to a report."""
