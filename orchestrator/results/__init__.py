"""The store to tables, statistics, the report and exports."""
