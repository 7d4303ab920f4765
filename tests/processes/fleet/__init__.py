"""The soak on PostgreSQL: five workers, every feature at once, and faults, judged by a ledger outside the store."""
