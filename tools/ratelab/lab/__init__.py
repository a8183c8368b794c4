"""The client for a running lab."""
