"""Runs a sweep's loop, which turns workers' messages into records and answers, and fills free slots. It uses no Ray."""
