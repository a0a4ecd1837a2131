"""The typed data that passes between the stages."""
