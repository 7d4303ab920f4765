"""Durable orchestration for asyncio."""
