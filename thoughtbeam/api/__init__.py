"""The HTTP, OpenAI and gRPC interfaces, authentication and the page. Nothing here imports Ray."""
