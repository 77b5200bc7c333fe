"""Exports spans over OTLP, with the attributes of OpenInference or of OpenTelemetry's GenAI conventions."""
