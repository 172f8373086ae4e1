"""The test schema, as SQLAlchemy sees it."""

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

engine = create_engine("postgresql+psycopg://")


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    tenant_id: Mapped[int] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]


class Note(Base):
    __tablename__ = "notes"
    n: Mapped[int] = mapped_column(primary_key=True)
