"""Requests and responses. Each field is declared once, and every interface derives from these models."""
