<?php
// PDO: a named statement for every query, freed with DEALLOCATE, also inside transactions.

function expect($actual, $expected): void
{
    if ($actual !== $expected) {
        throw new Exception(json_encode($actual) . ' should be ' . json_encode($expected));
    }
}

$pdo = new PDO('pgsql:');
$pdo->exec("set work_mem = '7MB'");

$own = $pdo->prepare('select count(*), min(tenant_id) from orders where id > ?');
for ($n = 0; $n < 20; $n++) {
    $own->execute([$n % 10]);
    expect($own->fetch(PDO::FETCH_NUM), [10 - $n % 10, 1]);
}

// Should a DEALLOCATE fail here, PDO would report a commit and store nothing.
$pdo->beginTransaction();
$own = null;
$pdo->prepare("insert into notes values (nextval('tickets') * ?)")->execute([1]);
expect($pdo->lastInsertId(), '1');
$pdo->prepare('insert into notes values (?)')->execute([2]);
expect($pdo->commit(), true);
expect($pdo->lastInsertId(), '1');
$pdo->query("select nextval('tickets')");
expect($pdo->lastInsertId(), '2');
expect($pdo->lastInsertId('tickets'), '2');

try {
    $pdo->prepare('insert into orders values (?, 99)')->execute([2]);
    throw new Exception("wrote another tenant's row");
} catch (PDOException $error) {
    expect($error->getCode(), '42501');
}

$cursor = $pdo->prepare('select id from orders order by 1', [PDO::ATTR_CURSOR => PDO::CURSOR_SCROLL]);
$cursor->execute();
expect($cursor->fetch(PDO::FETCH_NUM, PDO::FETCH_ORI_LAST), [10]);
$cursor = null;

expect($pdo->query('show work_mem')->fetchColumn(), '7MB');
