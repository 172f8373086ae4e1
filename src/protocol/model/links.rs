//! Links each command on a relation, and each type, to the code that PostgreSQL runs for it.

use super::catalog::Command::{self, Delete, Insert, Select, Truncate, Update};
use super::catalog::{Action, Attachment, Oid, RelationKind};
use super::code::Builder;
use super::effects::Effects;
use super::names::{ANY_QUERY, EVENT_TRIGGERS, Node, TYPE_INPUT, TYPE_VALUE};

/// Operators that SQL uses without showing them, as for IN, LIKE, DISTINCT and ORDER BY.
const IMPLIED: [&str; 12] = ["=", "<>", "<", ">", "<=", ">=", "~~", "!~~", "~~*", "!~~*", "~", "!~"];

impl Builder<'_> {
    fn node(&self, relation: Oid, command: Command) -> Option<Node> {
        Some(self.names.relations.node(self.names.relations.position(relation)?, command as usize))
    }

    fn link(&mut self, (from, command): (Oid, Command), (to, caused): (Oid, Command)) {
        if let Some((from, to)) = self.node(from, command).zip(self.node(to, caused)) {
            self.graph.link(from, to);
        }
    }

    /// Has `node` call `nextval` or `setval`, which counts as an UPDATE of the sequence.
    pub(super) fn advance(&mut self, node: Node, sequence: Oid) {
        self.graph.mark(node, Effects::USES_SEQUENCES);
        if let Some(update) = self.node(sequence, Update) {
            self.graph.link(node, update);
        }
    }

    pub(super) fn link_relations(&mut self) {
        let catalog = self.catalog;
        for (position, relation) in catalog.relations.iter().enumerate() {
            let node = |command: Command| self.names.relations.node(position, command as usize);
            let memory = Effects::PROCESS_MEMORY.when(relation.kind == RelationKind::RemoteTable);
            self.graph.mark(node(Select), memory);
            self.graph
                .mark(node(Update), Effects::USES_SEQUENCES.when(relation.kind == RelationKind::Sequence));
            for command in [Insert, Update, Delete, Truncate] {
                self.graph.mark(node(command), Effects::WRITES | memory);
                // A write also reads, through the policies for SELECT or the query of a view.
                if command != Truncate {
                    self.graph.link(node(command), node(Select));
                }
            }
        }
        catalog.rules.iter().for_each(|rule| self.link_rule(rule));
        catalog.attachments.iter().for_each(|attachment| self.link_attachment(attachment));
        self.link_columns();
        self.link_policies();
        self.link_other_tables();
    }

    fn link_attachment(&mut self, attachment: &Attachment) {
        let nodes = attachment.commands.iter().filter_map(|command| self.node(attachment.relation, *command));
        let nodes: Vec<Node> = nodes.chain((attachment.relation == 0).then_some(EVENT_TRIGGERS)).collect();
        for node in nodes {
            attachment.function.inspect(|function| self.call(node, *function));
            attachment.expression.as_ref().inspect(|expression| _ = self.attach(node, expression));
        }
        let trigger = attachment.function.filter(|_| attachment.expression.is_none());
        let trigger = trigger.and_then(|oid| self.names.functions.position(oid));
        if let Some((relation, trigger)) = self.names.relations.position(attachment.relation).zip(trigger) {
            for command in &attachment.commands {
                self.code.triggers.entry((relation, *command)).or_default().push(trigger);
            }
        }
    }

    /// A rule for a write.
    fn link_action(&mut self, rule: &Attachment) {
        let position = self.names.relations.position(rule.relation);
        let (Some(position), Some(action), &[command]) = (position, &rule.expression, &*rule.commands) else {
            return;
        };
        let body = self.attach(self.names.relations.node(position, command as usize), action);
        if action.relations.iter().all(|(_, command)| *command == Select) {
            self.code.queries.entry((position, command)).or_default().push(body);
        }
    }

    fn link_rule(&mut self, rule: &Attachment) {
        let (Some(position), Some(query), [Select]) =
            (self.names.relations.position(rule.relation), &rule.expression, &*rule.commands)
        else {
            return self.link_action(rule);
        };
        // A materialized view runs its query for REFRESH alone, which counts as an INSERT.
        let is_stored = self.catalog.relations[position].kind == RelationKind::MaterializedView;
        let command = if is_stored { Insert } else { Select };
        let body = self.attach(self.names.relations.node(position, command as usize), query);
        self.code.views.insert(position, body);
        for (table, _) in query.relations.iter().filter(|_| !is_stored) {
            [Insert, Update, Delete].into_iter().for_each(|it| self.link((rule.relation, it), (*table, it)));
        }
    }

    fn link_columns(&mut self) {
        for columns in self.catalog.columns.iter() {
            let [Some(select), Some(insert), Some(update)] =
                [Select, Insert, Update].map(|command| self.node(columns.relation, command))
            else {
                continue;
            };
            columns.sequences.iter().for_each(|sequence| self.advance(insert, *sequence));
            for column in columns.list.iter() {
                for (node, slot) in [(select, TYPE_VALUE), (insert, TYPE_INPUT), (update, TYPE_INPUT)] {
                    self.use_type(node, column.type_oid, slot);
                }
            }
        }
    }

    fn link_policies(&mut self) {
        for policy in self.catalog.policies.iter() {
            let Some(node) = self.node(policy.relation, policy.command.unwrap_or(Select)) else { continue };
            policy.expressions().for_each(|expression| _ = self.attach(node, expression));
        }
    }

    fn link_other_tables(&mut self) {
        let catalog = self.catalog;
        for link in catalog.parents.iter() {
            Command::ALL.into_iter().for_each(|it| self.link((link.parent, it), (link.child, it)));
            let parent = self.names.relations.position(link.parent).map(|at| catalog.relations[at].kind);
            if parent == Some(RelationKind::PartitionedTable) {
                self.link_row_movement(link.parent, link.child);
            }
        }
        for key in catalog.foreign_keys.iter() {
            self.link((key.target, Truncate), (key.relation, Truncate));
            for (command, action) in [(Update, key.on_update), (Delete, key.on_delete)] {
                let caused: &[Command] = match action {
                    Action::Nothing => &[],
                    Action::Cascade => &[command],
                    Action::SetNull => &[Update],
                    Action::SetDefault => &[Update, Insert],
                };
                caused.iter().for_each(|caused| self.link((key.target, command), (key.relation, *caused)));
            }
        }
    }

    /// An UPDATE may move a row to another partition, as a DELETE and an INSERT.
    fn link_row_movement(&mut self, parent: Oid, child: Oid) {
        [Insert, Delete].into_iter().for_each(|caused| self.link((parent, Update), (child, caused)));
    }

    pub(super) fn link_types(&mut self) {
        let (catalog, names) = (self.catalog, self.names);
        for (position, described) in catalog.types.iter().enumerate() {
            let [value, input] = [TYPE_VALUE, TYPE_INPUT].map(|slot| names.types.node(position, slot));
            self.graph.link(input, value);
            for part in &described.parts {
                self.use_type(value, *part, TYPE_VALUE);
                self.use_type(input, *part, TYPE_INPUT);
            }
            described.checks.as_ref().inspect(|checks| _ = self.attach(input, checks));
        }
        for (position, operator) in catalog.operators.iter().enumerate() {
            let node = names.operators.node(position, 0);
            self.call(node, operator.function);
            if operator.symbol.as_deref().is_none_or(|symbol| IMPLIED.contains(&symbol)) {
                let types = operator.types.map(|oid| names.types.position(oid));
                types
                    .iter()
                    .flatten()
                    .for_each(|at| self.graph.link(names.types.node(*at, TYPE_VALUE), node));
                if types == [None, None] {
                    self.graph.link(ANY_QUERY, node);
                }
            }
        }
    }
}
