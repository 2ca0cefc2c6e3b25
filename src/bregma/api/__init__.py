"""The public functions, each of which converts its arguments and calls one function below."""
