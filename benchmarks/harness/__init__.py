"""What every suite shares: processes to measure in, stores to measure on, and the report."""
