from django.db import migrations, models


class Migration(migrations.Migration):
    operations = [
        migrations.CreateModel("Review", [("order", models.IntegerField(primary_key=True))]),
        migrations.RunSQL("insert into shop_review select id from orders", migrations.RunSQL.noop),
        migrations.AddField("Review", "stars", models.IntegerField(default=5)),
    ]
