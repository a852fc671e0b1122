"""Running a ledger: metrics, notices, health, the doctor, search and pruning."""
