from django.db import models


class Order(models.Model):
    id = models.IntegerField(primary_key=True)
    tenant_id = models.BigIntegerField()

    class Meta:
        managed = False
        db_table = "orders"


class Review(models.Model):
    order = models.IntegerField(primary_key=True)
    stars = models.IntegerField(default=5)

    class Meta:
        indexes = [models.Index(fields=["stars"], name="by_stars")]
