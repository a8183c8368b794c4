"""The bundled rate limit service: Envoy's gRPC API, with envoyproxy/ratelimit's settings, rules and Redis keys."""
