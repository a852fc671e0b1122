"""Schedules with deploys, bugs, failing steps and careless operators, through a real `App`."""
