from django.contrib.postgres.operations import AddIndexConcurrently
from django.db import migrations, models


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("shop", "0001_reviews")]
    operations = [AddIndexConcurrently("Review", models.Index(fields=["stars"], name="by_stars"))]
