//! Connecting to the database and migrating it, however late it answers, and finding its faults.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow};
use sqlx::{
    ConnectOptions, Row, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    postgres::PgConnectOptions,
    query,
};
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    Postgres, address,
    session::{PATIENCE, Pool, fault},
};
use crate::{
    health::{Fault, Health},
    queue::store::Unsuitable,
};

/// A released migration never changes. The table `proofd_migrations` lists those that have run.
const MIGRATIONS: &[&str] = &[
    include_str!("1.sql"),
    include_str!("2.sql"),
    include_str!("3.sql"),
    include_str!("4.sql"),
    include_str!("5.sql"),
];

/// How long a start waits for the database, and then goes on without it.
const START_PATIENCE: Duration = Duration::from_secs(5);
/// How long migrating may take. A migration may index a day's jobs, or wait for another replica that does.
const MIGRATION_LIMIT: Duration = Duration::from_mins(10);

/// Marks as [`Unsuitable`] the errors that only another URL or grant can mend. The chain of causes is
/// dropped, since sqlx's messages already quote them.
fn sorted(error: sqlx::Error) -> Error {
    // By SQLSTATE: a refused login, no such database or schema, and a lack of privileges.
    let is_refusal =
        |code: &str| ["28", "3D", "3F", "42501"].iter().any(|start| code.starts_with(start));
    let code = error.as_database_error().and_then(|error| error.code());
    match error {
        sqlx::Error::Configuration(_) | sqlx::Error::Tls(_) => Unsuitable(error.to_string()).into(),
        _ if code.is_some_and(|code| is_refusal(&code)) => Unsuitable(error.to_string()).into(),
        _ => anyhow!("{error}"),
    }
}

/// Runs the migrations that have not run yet. An advisory lock serialises replicas that start together.
async fn migrate(options: &PgConnectOptions) -> Result<()> {
    let connection = timeout(PATIENCE, options.connect()).await.context("no answer")?;
    let mut connection = connection.map_err(sorted)?;
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &sql)| {
        Migration::new(version, "".into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    let run = migrator.dangerous_set_table_name("proofd_migrations").run_direct(
        None,
        &mut connection,
        false,
    );
    timeout(MIGRATION_LIMIT, run).await.context("no answer")?.map_err(|error| match error {
        MigrateError::VersionMissing(_) => {
            Unsuitable("a later release of proofd has written it".into()).into()
        }
        MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => sorted(error),
        other => Unsuitable(other.to_string()).into(),
    })
}

impl Postgres {
    /// Connects and migrates. A database that does not answer has a fault until a probe finds it
    /// sound. No error quotes the URL, which may hold a password.
    pub async fn connect(url: &str, lease: Duration, replica_name: &str) -> Result<Self> {
        let options = address::parse(url)?;
        let (options, health) = (
            options.application_name("proofd").disable_statement_logging(),
            Arc::<Health>::default(),
        );
        let db = Self {
            // A crowd of clients can make this pool's calls time out, so its errors do not mark the
            // database as faulty.
            clients: Pool::new(&options, 4, None),
            work: Pool::new(&options, 2, Some(health.clone())),
            lease,
            replica_name: replica_name.into(),
            replica_id: Uuid::new_v4(),
            health,
            is_migrated: Arc::default(),
            followers: Arc::default(),
            last_line: Arc::default(),
            last_survey: Arc::default(),
        };
        match timeout(START_PATIENCE, db.migrate()).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) if error.is::<Unsuitable>() => {
                return Err(anyhow!("cannot use the database {error:#}"));
            }
            Ok(Err(error)) => db.health.set(Some(fault(error))),
            Err(_) => {
                db.health.set(Some(fault(format_args!("it gave no answer in {START_PATIENCE:?}"))))
            }
        }
        Ok(db)
    }

    async fn migrate(&self) -> Result<()> {
        let options = self.work.connections.connect_options();
        let place = || format!("at {}:{}", options.get_host(), options.get_port());
        migrate(&options).await.with_context(place)?;
        self.is_migrated.store(true, Relaxed);
        Ok(())
    }

    /// Fails at once while the database has a fault, for a call that could only wait for its time limit.
    pub(super) fn ensure_sound(&self) -> Result<(), Fault> {
        self.health.fault().map_or(Ok(()), Err)
    }

    /// Waits until the database has had a fault for half a second, and returns the fault. A database that
    /// is only read-only or full answers a read within that time.
    pub(super) async fn lasting_fault(&self) -> Fault {
        loop {
            let before = self.health.fault();
            tokio::time::sleep(Duration::from_millis(500)).await;
            if let Some(fault) = before.and(self.health.fault()) {
                return fault;
            }
        }
    }

    /// Fails if the database takes no write. Only a successful probe clears the database's fault.
    pub async fn probe(&self) -> Result<(), Fault> {
        if !self.is_migrated.load(Relaxed) {
            self.migrate().await.map_err(fault)?;
        }
        let rows = self
            .work
            .rows(query("SELECT current_setting('transaction_read_only')::boolean"))
            .await?;
        if rows[0].try_get(0)? {
            return Err(fault("it is read-only"));
        }
        if self.health.fault().is_some() {
            let write = "INSERT INTO proofd_offers VALUES ('', 0)
                         ON CONFLICT (key, host_bytes) DO UPDATE SET offered_at = now()";
            self.work.rows(query(write)).await?;
            self.health.set(None);
        }
        Ok(())
    }
}
