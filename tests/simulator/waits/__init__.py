"""Timers, signals, schedules, versions and limits, in real apps."""
