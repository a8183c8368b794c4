"""Runs inside Locust, beside a user's locustfile: records its requests, and reports them to a controller."""
