"""Checks between ranks, the watchdog, and reports. None of them touches the data path."""
